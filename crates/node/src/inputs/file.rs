//! Follows a file in a task's folder.

use std::io::ErrorKind;
use std::time::Duration;

use base64::Engine;
use drover_model::input::InputAnswer;

use super::Teller;
use crate::blocking::blocking;
use crate::site::Site;
use crate::stage::Place;

const LOOK_AGAIN: Duration = Duration::from_secs(2);

pub(super) async fn follow(site: &Site, path: &str, mut teller: Teller) {
    let Some(asker) = teller.asker() else { return };
    let place = match Place::to_read(&site.folders(asker.work.id()), &asker.task, path) {
        Ok(place) => place,
        Err(why) => return teller.tell(InputAnswer::Denied(why.to_string())),
    };
    loop {
        let place = place.clone();
        teller.tell(match blocking(move || place.read()).await {
            Ok(bytes) => InputAnswer::Found(base64::prelude::BASE64_STANDARD.encode(bytes).into()),
            Err(error) if error.kind() == ErrorKind::NotFound => InputAnswer::Absent,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => InputAnswer::Denied(error.to_string()),
            Err(error) => InputAnswer::Unreachable(error.to_string()),
        });
        tokio::time::sleep(LOOK_AGAIN).await;
    }
}
