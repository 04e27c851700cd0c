//! What a server keeps on disk: its `identity`, its Raft `log` (in `frames`, by the `writer`), and the snapshot of its
//! `fsm`.

mod disk;
pub(crate) mod envelope;
mod frames;
mod fsm;
mod identity;
mod log;
mod writer;

pub(crate) use disk::is_full;
pub use disk::{Disk, DiskDir};
pub use envelope::FormatError;
pub(crate) use fsm::{PreappliedBatch, StateMachine, replay, report_violations};
pub(crate) use identity::StoredIdentity;
pub(crate) use log::Log;

/// The newest format of a file, log entry or backup that this release reads.
pub(crate) const FORMAT: u32 = drover_model::Format::NEWEST.number();

/// A file that an operator creates in a server's directory to make it a cluster of one, after the quorum is lost.
pub const RECOVERY_FILE: &str = "recover-alone";

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::*;
    use crate::raft::Types;

    struct InTempDir;

    impl StoreBuilder<Types, Log, StateMachine, TempDir> for InTempDir {
        async fn build(&self) -> Result<(TempDir, Log, StateMachine), StorageError<Types>> {
            let dir = TempDir::new().unwrap();
            let disk = Arc::new(DiskDir::create(dir.path().into()).unwrap());
            let (log, writer) = Log::open(disk.clone(), false).await.unwrap();
            tokio::spawn(writer);
            Ok((dir, log, StateMachine::open(disk, false).await.unwrap()))
        }
    }

    #[tokio::test]
    async fn the_store_passes_openrafts_storage_suite() {
        crate::raft::Runtime::scope(0, Suite::test_all(InTempDir)).await.unwrap();
    }
}
