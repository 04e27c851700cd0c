//! Serves the variable watches of one node's tasks.
//!
//! A variable is watched once however many tasks read it: a change is checked, decrypted and sent once. Access is still
//! checked for each task, and each update lists the tasks that it is for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drover_model::NodeId;
use drover_model::acl::Capability;
use drover_model::input::{Input, InputAnswer};
use drover_model::trust::Digest;
use drover_model::variable::VariableKey;
use drover_protocol::handshake::Caller;
use drover_protocol::secret::digest;
use drover_protocol::workload::{WATCHES_MAX, Watch, WatchRequest, WatchUpdate};
use drover_protocol::{Link, LinkError};
use drover_state::{State, Table};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use crate::keyring::describe_variable;
use crate::rpc::workloads::{NO_SUCH_TASK, own_workload};
use crate::{Server, ServerError};

const SILENCE_MAX: Duration = Duration::from_secs(60);
const REQUEST_BYTES_MAX: usize = 64 << 10;

/// Answers a node's watches for as long as this server leads.
pub(crate) async fn serve(server: &Server, caller: Caller) -> Result<(), LinkError> {
    let mut watches = Watches::new(server, caller.key.node_id());
    let link: Link<WatchUpdate, WatchRequest> = caller.accept(()).await?;
    let (mut sender, mut receiver) = link.split();
    let mut leadership_lost = std::pin::pin!(server.leadership_lost());
    let version = |state: &State| (state.modified(Table::Variables), state.modified(Table::Access));
    let mut seen = version(&server.fsm.state());
    let mut last_heard = Instant::now();
    loop {
        let request = tokio::select! {
            () = &mut leadership_lost => return Ok(()),
            () = sleep_until(last_heard + SILENCE_MAX) => return Ok(()),
            request = receiver.recv_within(REQUEST_BYTES_MAX) => Some(request?),
            () = server.until(move |state| version(state) != seen) => None,
        };
        let state = server.fsm.state();
        last_heard = if request.is_some() { Instant::now() } else { last_heard };
        let updates = match request {
            None => {
                let (_, access) = std::mem::replace(&mut seen, version(&state));
                watches.changed(&state, access != seen.1)
            }
            Some(WatchRequest::Begin(id, watch)) => watches.begin(&state, id, watch),
            Some(WatchRequest::End(id)) => {
                watches.end(id);
                continue;
            }
            Some(WatchRequest::Ping) => vec![WatchUpdate::Pong],
        };
        for update in updates {
            sender.send(&update).await?;
        }
    }
}

pub(crate) struct Watches<'a> {
    viewer: Viewer<'a>,
    by_input: BTreeMap<Input, Watched>,
    /// The input of each reader, by watch id.
    inputs: BTreeMap<u64, Input>,
}

#[derive(Default)]
struct Watched {
    /// A fingerprint of what was stored when all readers were last updated.
    seen: Option<Digest>,
    readers: BTreeMap<u64, Reader>,
}

struct Reader {
    watch: Watch,
    last_sent: Option<Digest>,
}

/// The variables that an input covers, without their items, which are decrypted only when they are sent.
type Stored = Vec<(VariableKey, Value)>;

/// What a task may see, as positions in a [`Stored`], or why it is denied.
type View = Result<Vec<usize>, Denied>;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
enum Denied {
    #[error("{NO_SUCH_TASK}")]
    NoSuchTask,
    #[error(
        "a task reads nomad/jobs/{job} and the paths of its own group and task, and others only by a policy \
         (`acl policy apply -job`)"
    )]
    OutsideItsPaths { job: Arc<str> },
    #[error("it is no variable")]
    NotAVariable,
}

impl<'a> Watches<'a> {
    pub(crate) fn new(server: &'a Server, node: NodeId) -> Self {
        Self { viewer: Viewer { server, node }, by_input: BTreeMap::new(), inputs: BTreeMap::new() }
    }

    pub(crate) fn begin(&mut self, state: &State, id: u64, watch: Watch) -> Vec<WatchUpdate> {
        self.end(id);
        if self.inputs.len() >= WATCHES_MAX {
            let why = format!("this node's tasks read the limit of {WATCHES_MAX} variables");
            return vec![WatchUpdate::Of(id, InputAnswer::Unreachable(why))];
        }
        let input = watch.input.clone();
        let mut reader = Reader { watch, last_sent: None };
        let updates = self.viewer.updates_for(state, &input, &stored(state, &input), [(&id, &mut reader)]);
        self.inputs.insert(id, input.clone());
        let watched = self.by_input.entry(input).or_default();
        watched.readers.insert(id, reader);
        watched.seen = None;
        updates
    }

    fn end(&mut self, id: u64) {
        if let Some(input) = self.inputs.remove(&id)
            && let Some(watched) = self.by_input.get_mut(&input)
            && watched.readers.remove(&id).is_some()
            && watched.readers.is_empty()
        {
            self.by_input.remove(&input);
        }
    }

    /// The updates that are due. Readers are checked only if their input or the ACL policies have changed.
    pub(crate) fn changed(&mut self, state: &State, has_new_policies: bool) -> Vec<WatchUpdate> {
        let mut updates = Vec::new();
        for (input, Watched { seen, readers }) in &mut self.by_input {
            let stored = stored(state, input);
            let fingerprint = Some(fingerprint_of(stored.iter().map(|(_, about)| about).collect::<Vec<_>>()));
            if *seen != fingerprint || has_new_policies {
                updates.extend(self.viewer.updates_for(state, input, &stored, readers.iter_mut()));
                *seen = fingerprint.filter(|_| readers.values().all(|reader| reader.last_sent.is_some()));
            }
        }
        updates
    }
}

struct Viewer<'a> {
    server: &'a Server,
    node: NodeId,
}

impl Viewer<'_> {
    /// One update for each set of readers that may see the same thing and have not been sent it.
    fn updates_for<'r>(
        &self,
        state: &State,
        input: &Input,
        stored: &Stored,
        readers: impl IntoIterator<Item = (&'r u64, &'r mut Reader)>,
    ) -> Vec<WatchUpdate> {
        let mut by_view = BTreeMap::<View, Vec<_>>::new();
        let mut updates = Vec::new();
        for (&id, reader) in readers {
            by_view.entry(self.view(state, &reader.watch, stored)).or_default().push((id, reader));
        }
        for (view, mut readers) in by_view {
            let mut answer = answer_without_items(input, stored, view);
            let mut fingerprint = Some(fingerprint_of(&answer));
            readers.retain(|(_, reader)| reader.last_sent != fingerprint);
            if readers.is_empty() {
                continue;
            } else if let Err(error) = self.add_items(state, input, &mut answer) {
                answer = InputAnswer::Unreachable(error.to_string());
                fingerprint = None;
            }
            for (_, reader) in &mut readers {
                reader.last_sent = fingerprint;
            }
            updates.push(WatchUpdate::OfAll(readers.iter().map(|&(id, _)| id).collect(), answer));
        }
        updates
    }

    fn view(&self, state: &State, watch: &Watch, stored: &Stored) -> View {
        let workload = own_workload(state, self.node, watch.alloc, &watch.task).ok_or(Denied::NoSuchTask)?;
        let is_open = self.server.config.workloads.open;
        let may = |capability, key: &_| is_open || state.workload_may(&workload, capability, key);
        match &watch.input {
            Input::Variable { namespace, path } if !may(Capability::Read, &VariableKey::new(namespace, path)) => {
                Err(Denied::OutsideItsPaths { job: workload.job.id.clone() })
            }
            Input::Variable { .. } => Ok((0..stored.len()).collect()),
            Input::Variables { .. } => {
                Ok((0..stored.len()).filter(|&nth| may(Capability::List, &stored[nth].0)).collect())
            }
            _ => Err(Denied::NotAVariable),
        }
    }

    fn add_items(&self, state: &State, input: &Input, answer: &mut InputAnswer) -> Result<(), ServerError> {
        if let (Input::Variable { namespace, path }, InputAnswer::Found(found)) = (input, answer) {
            let key = VariableKey::new(namespace, path);
            let items = state.variable(&key).map(|known| self.server.decrypt(state, &key, &known.items));
            found["Items"] = json!(items.transpose()?);
        }
        Ok(())
    }
}

fn stored(state: &State, input: &Input) -> Stored {
    match input {
        Input::Variable { namespace, path } => {
            let key = VariableKey::new(namespace, path);
            Vec::from_iter(state.variable(&key).map(|known| (key.clone(), describe_variable(&key, known))))
        }
        Input::Variables { namespace, prefix } => state
            .variables(namespace, prefix)
            .map(|(key, known)| (key.clone(), describe_variable(key, known)))
            .collect(),
        _ => Stored::new(),
    }
}

/// All of an answer but the items.
fn answer_without_items(input: &Input, stored: &Stored, view: View) -> InputAnswer {
    match (input, view.map(|positions| positions.into_iter().map(|nth| stored[nth].1.clone()))) {
        (_, Err(why)) => InputAnswer::Denied(why.to_string()),
        (Input::Variable { .. }, Ok(mut visible)) => visible.next().map_or(InputAnswer::Absent, InputAnswer::Found),
        (_, Ok(visible)) => InputAnswer::Found(visible.collect()),
    }
}

fn fingerprint_of(value: impl Serialize) -> Digest {
    digest(json!(value).to_string().as_bytes())
}
