//! Follows drover's own catalog, whose changes the leader pushes.

use std::convert::Infallible;

use drover_model::input::{Input, InputAnswer};
use drover_protocol::session::WATCH_SILENCE_MAX;
use serde_json::Value;
use tokio::time::timeout;

use super::Teller;
use crate::site::Site;

pub(super) async fn follow(site: &Site, input: &Input, mut teller: Teller, reshape: fn(Value) -> Value) {
    loop {
        let Err(why) = listen(site, input, &mut teller, reshape).await;
        teller.fail(InputAnswer::Unreachable(why)).await;
    }
}

async fn listen(
    site: &Site,
    input: &Input,
    teller: &mut Teller,
    reshape: fn(Value) -> Value,
) -> Result<Infallible, String> {
    let mut link = site.uplink.watch(input.clone()).await.map_err(|error| error.to_string())?;
    loop {
        match timeout(WATCH_SILENCE_MAX, link.recv()).await {
            Ok(Ok(Some(InputAnswer::Found(json)))) => teller.tell(InputAnswer::Found(reshape(json))),
            Ok(Ok(Some(answer))) => teller.tell(answer),
            Ok(Ok(None)) => {}
            Ok(Err(_)) | Err(_) => return Err("the connection to the leader was lost".into()),
        }
    }
}
