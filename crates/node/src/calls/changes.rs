//! Wakes those who follow a file or a folder. They share one inotify instance, since a user may have only 128.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use drover_protocol::call::CallError;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{OnceCell, watch};

/// It takes nothing from the kernel until something is first followed.
#[derive(Default)]
pub(super) struct Watcher(OnceCell<Arc<Inotify>>);

struct Inotify {
    fd: AsyncFd<OwnedFd>,
    /// By the kernel's number for the watch, which is the same for all who follow one file.
    watches: Mutex<HashMap<i32, Watch>>,
}

#[derive(Default)]
struct Watch {
    wake: watch::Sender<()>,
    followers: usize,
}

/// The changes to one file, or to anything in one folder.
pub(super) struct Changes {
    inotify: Arc<Inotify>,
    number: i32,
    woken: watch::Receiver<()>,
}

impl Watcher {
    pub(super) async fn follow(&self, path: &Path) -> Result<Changes, CallError> {
        let inotify = self.0.get_or_try_init(async || Inotify::start()).await;
        let changes = inotify.and_then(|inotify| inotify.follow(path));
        changes.map_err(|error| CallError::Failed(format!("cannot follow it (see fs.inotify limits): {error}")))
    }
}

impl Inotify {
    fn start() -> io::Result<Arc<Self>> {
        let fd = super::pollable(inotify::init(CreateFlags::CLOEXEC)?)?;
        let inotify = Arc::new(Self { fd, watches: Mutex::default() });
        let reader = inotify.clone();
        tokio::spawn(async move {
            while reader.fd.async_io(Interest::READABLE, |fd| reader.wake_followers(fd)).await.is_ok() {}
        });
        Ok(inotify)
    }

    fn watches(&self) -> MutexGuard<'_, HashMap<i32, Watch>> {
        self.watches.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn follow(self: &Arc<Self>, path: &Path) -> io::Result<Changes> {
        // Locked first, so that the last follower of the same file cannot remove the watch in between.
        let mut watches = self.watches();
        let number = inotify::add_watch(&self.fd, path, WatchFlags::MODIFY | WatchFlags::CREATE | WatchFlags::ATTRIB)?;
        let watch = watches.entry(number).or_default();
        watch.followers += 1;
        Ok(Changes { inotify: self.clone(), number, woken: watch.wake.subscribe() })
    }

    /// Takes one buffer of events.
    fn wake_followers(&self, fd: &OwnedFd) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut events, watches) = (inotify::Reader::new(fd, &mut buffer), self.watches());
        loop {
            let event = events.next()?;
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                watches.values().for_each(|watch| watch.wake.send_replace(()));
            } else if let Some(watch) = watches.get(&event.wd()) {
                watch.wake.send_replace(());
            }
            if events.is_buffer_empty() {
                return Ok(());
            }
        }
    }
}

impl Changes {
    /// Waits, unless there has been a change since the last call.
    pub(super) async fn next(&mut self) {
        self.woken.changed().await.ok();
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        let mut watches = self.inotify.watches();
        let Some(watch) = watches.get_mut(&self.number) else { return };
        watch.followers -= 1;
        if watch.followers == 0 {
            watches.remove(&self.number);
            // The kernel has removed it already if the file is gone.
            inotify::remove_watch(&self.inotify.fd, self.number).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn each_follower_hears_of_its_own_folder_until_it_leaves() {
        let (watcher, busy, quiet) = (Watcher::default(), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let follow = async |folder: &tempfile::TempDir| watcher.follow(folder.path()).await.unwrap();
        let (leaver, mut stayer, mut other) = (follow(&busy).await, follow(&busy).await, follow(&quiet).await);
        drop(leaver);

        std::fs::write(busy.path().join("log"), "news").unwrap();
        stayer.next().await;
        assert_eq!(other.next().now_or_never(), None);

        drop((stayer, other));
        assert!(watcher.0.get().unwrap().watches().is_empty());
    }
}
