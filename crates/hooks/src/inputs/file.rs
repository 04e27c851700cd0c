//! Follows a file in a task's directory.

use std::io::ErrorKind;
use std::time::Duration;

use base64::Engine;
use drover_fs::blocking;
use drover_model::input::InputAnswer;
use drover_storage::TaskFile;

use super::Publisher;
use crate::env::TaskRef;

const POLL_EVERY: Duration = Duration::from_secs(2);

pub(super) async fn follow(path: &str, task: &TaskRef, mut publisher: Publisher) {
    let file = match TaskFile::to_read(&task.alloc.dir(), &task.name, path) {
        Ok(file) => file,
        Err(why) => return publisher.publish(InputAnswer::Denied(why.to_string())),
    };
    loop {
        let file = file.clone();
        publisher.publish(match blocking(move || file.read()).await {
            Ok(bytes) => InputAnswer::Found(base64::prelude::BASE64_STANDARD.encode(bytes).into()),
            Err(error) if error.kind() == ErrorKind::NotFound => InputAnswer::Absent,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => InputAnswer::Denied(error.to_string()),
            Err(error) => InputAnswer::Unreachable(error.to_string()),
        });
        tokio::time::sleep(POLL_EVERY).await;
    }
}
