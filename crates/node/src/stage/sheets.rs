//! A task's templates, and the files that have been made from them. All of it may block.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use drover_model::input::{Input, MissingInput};
use drover_model::job::interpolate::Filled;
use drover_model::job::{EXEC, Glob, JAVA, Template, Texts};
use drover_model::trust::Digest;
use drover_protocol::secret::digest;
use drover_template::{Rendering, read_env_file};
use serde::{Deserialize, Serialize};

use super::place::{Access, Place};
use super::sight::{Seen, Sight};
use crate::driver::Setup;
use crate::inputs::{Asker, Subscription};
use crate::site::Site;

/// Tells the next agent what has been rendered, so that its start disturbs no task.
const RECORD: &str = "private/templates.v1.json";

pub(super) struct Sheets {
    site: Arc<Site>,
    asker: Asker,
    pub all: Vec<Sheet>,
    pub subscriptions: BTreeMap<Input, Subscription>,
    /// Those with leases that no template uses any more, though the task still may.
    pub disused: Vec<Subscription>,
}

pub(super) struct Sheet {
    pub spec: Template,
    /// What came of the latest rendering.
    pub standing: Standing,
    /// Whether its file is there, as it was written.
    pub has_file: bool,
    /// If the latest rendering replaced a secret, how long a process may go on with the old one.
    pub patience: Option<std::time::Duration>,
    parsed: drover_template::Template,
    place: Place,
    access: Access,
    digests: Option<Digests>,
    variables: Texts,
    seen: Seen,
    /// What its file was made from. Those watches go on, since a secret's lease may hang on one.
    sources: BTreeSet<Input>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Standing {
    Untried,
    /// For a store's first answer, or for the variables of an `env` template.
    Pending,
    Lacks(Vec<MissingInput>),
    Faulty(String),
    Rendered,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Digests {
    seen: Digest,
    text: Digest,
}

impl Sheets {
    /// Takes up the files that are there already, unless it is to begin `afresh`.
    pub(super) fn open(site: Arc<Site>, asker: Asker, afresh: bool) -> Result<Self, String> {
        let setup = site.bare_setup(asker.work.clone(), &asker.task)?;
        let record = record_place(&setup.folders, &asker)?.read().ok().filter(|_| !afresh);
        let record: Vec<Option<Digests>> =
            record.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        let mut all = Vec::<Sheet>::new();
        for (nth, spec) in setup.task.templates.iter().enumerate() {
            let sheet =
                Sheet::new(&setup, spec, record.get(nth).copied().flatten()).map_err(|why| blame(spec, &why))?;
            if all.iter().any(|other| other.place == sheet.place) {
                return Err(blame(spec, "another template has the same destination"));
            }
            let is_denied =
                |name: &&str| site.config.tasks.function_denylist.iter().any(|it| Glob::new(it).matches(name));
            if let Some(name) = sheet.parsed.functions().find(is_denied) {
                return Err(blame(spec, &format!("`{name}` is in this node's `function_denylist`")));
            }
            all.push(sheet);
        }
        // The others may use the variables of those with `env`.
        all.sort_by_key(|sheet| !sheet.spec.env);
        let sheets = Self { site, asker, all, subscriptions: BTreeMap::new(), disused: Vec::new() };
        sheets.publish_variables();
        Ok(sheets)
    }

    pub(super) fn is_stale(&self, sheet: &Sheet) -> bool {
        let address = |answer: &Option<Arc<_>>| answer.as_ref().map(Arc::as_ptr);
        let now = |input| self.subscriptions.get(input).and_then(Subscription::answer);
        sheet.standing == Standing::Untried
            || sheet.seen.inputs.iter().any(|(input, seen)| address(seen) != address(&now(input)))
    }

    /// Makes stale those that have read a token or a secret of the task's which has been replaced.
    pub(super) fn check_variables(&mut self) -> Result<(), String> {
        let bare = self.site.bare_setup(self.asker.work.clone(), &self.asker.task)?;
        let whole = self.site.setup(self.asker.work.clone(), &self.asker.task)?.provisional();
        let (mut bare, mut whole) = (bare.scope()?, whole.scope()?);
        for sheet in &mut self.all {
            if sheet.seen.has_other_variables(if sheet.spec.env { &mut bare } else { &mut whole }) {
                sheet.standing = Standing::Untried;
            }
        }
        Ok(())
    }

    /// Renders those that are `due`, and any whose variables that changes. Returns those whose text is another now.
    pub(super) fn render(&mut self, due: &BTreeSet<usize>) -> Result<Vec<usize>, String> {
        let (mut changed, with_env) = (Vec::new(), self.all.partition_point(|sheet| sheet.spec.env));
        let bare = self.site.bare_setup(self.asker.work.clone(), &self.asker.task)?;
        for &nth in due.range(..with_env) {
            changed.extend(self.render_one(nth, &bare, true)?.then_some(nth));
        }
        let has_all = self.publish_variables();
        let setup = bare.with_rendered(&self.variables()).provisional();
        let mut scope = setup.scope()?;
        for nth in with_env..self.all.len() {
            let Sheet { seen, standing, .. } = &self.all[nth];
            let differs = seen.has_other_variables(&mut scope);
            if due.contains(&nth) || with_env > 0 && (differs || *standing == Standing::Pending) {
                changed.extend(self.render_one(nth, &setup, has_all)?.then_some(nth));
            }
        }
        let used: BTreeSet<_> = self.all.iter().flat_map(|it| it.seen.inputs.keys().chain(&it.sources)).collect();
        let unused = self.subscriptions.extract_if(.., |input, _| !used.contains(input));
        self.disused.extend(unused.map(|(_, subscription)| subscription).filter(Subscription::has_lease));
        Ok(changed)
    }

    fn render_one(&mut self, nth: usize, setup: &Setup, has_all_variables: bool) -> Result<bool, String> {
        let Self { site, asker, subscriptions, all, .. } = self;
        let sheet = &mut all[nth];
        if sheet.spec.once && sheet.has_file {
            sheet.standing = Standing::Rendered;
            return Ok(false);
        }
        let mut sight = Sight { site, asker, subscriptions, setup, scope: setup.scope()?, seen: Seen::default() };
        let rendering = sheet.parsed.render(&mut sight);
        sheet.patience = sheet.seen.patience(&sight.seen);
        sheet.seen = sight.seen;
        let mut is_changed = false;
        sheet.standing = match rendering {
            _ if !has_all_variables && sheet.seen.variables.values().any(Option::is_none) => Standing::Pending,
            Ok(Rendering::Unanswered) => Standing::Pending,
            Ok(Rendering::Lacks(missing)) => Standing::Lacks(missing),
            Ok(Rendering::Text(text)) => sheet.write(&text).map_or_else(Standing::Faulty, |is_new| {
                is_changed = is_new;
                Standing::Rendered
            }),
            Err(error) => Standing::Faulty(error.to_string()),
        };
        Ok(is_changed)
    }

    fn variables(&self) -> Texts {
        self.all.iter().flat_map(|sheet| sheet.variables.clone()).collect()
    }

    /// Returns whether they are all known.
    fn publish_variables(&self) -> bool {
        let has_all = self.all.iter().all(|sheet| sheet.has_file || !sheet.spec.env);
        if has_all && self.all.iter().any(|sheet| sheet.spec.env) {
            self.site.rendered.set(self.asker.work.task_key(&self.asker.task), self.variables());
        }
        has_all
    }

    /// It is called once the task has been told of every change, so that the next agent makes up for any it has not.
    pub(super) fn save_record(&self) -> Result<(), String> {
        let specs = self.asker.work.group().task(&self.asker.task).into_iter().flat_map(|task| &task.templates);
        let digests =
            |spec: &Template| self.all.iter().find(|sheet| sheet.spec.destination == spec.destination)?.digests;
        let record = serde_json::json!(specs.map(digests).collect::<Vec<_>>()).to_string();
        let place = record_place(&self.site.folders(self.asker.work.id()), &self.asker)?;
        place.write(record.as_bytes(), Access { mode: 0o600, uid: None, gid: None }).map_err(|error| error.to_string())
    }
}

fn record_place(folders: &crate::folders::Folders, asker: &Asker) -> Result<Place, String> {
    Place::new(folders, &asker.task, RECORD).map_err(|error| error.to_string())
}

/// The destination is as it is written, with nothing filled in.
pub(super) fn blame(spec: &Template, why: &str) -> String {
    format!("template {:?}: {why}", spec.destination)
}

impl Sheet {
    fn new(setup: &Setup, spec: &Template, digests: Option<Digests>) -> Result<Self, String> {
        let (mut scope, folders, task) = (setup.scope()?, &setup.folders, &setup.task.name);
        // A task whose own folder is its root has the shared one at `alloc`.
        let sees_shared = [EXEC, JAVA].contains(&&*setup.task.driver);
        let mut fill = |path: &str| match scope.fill_strict(path).map(Filled::into_exposed) {
            Ok(path) if sees_shared && path.trim_start_matches("./").starts_with("alloc/") => Ok(format!("../{path}")),
            filled => filled.map_err(|error| error.to_string()),
        };
        let place = Place::new(folders, task, &fill(&spec.destination)?).map_err(|error| error.to_string())?;
        let text = match spec.source.as_ref().filter(|source| !source.is_empty()) {
            Some(source) => {
                let read = Place::to_read(folders, task, &fill(source)?)
                    .map_err(std::io::Error::other)
                    .and_then(|it| it.read());
                let text = read.and_then(|bytes| String::from_utf8(bytes).map_err(std::io::Error::other));
                text.map_err(|error| format!("cannot read its source {source:?}: {error}"))?
            }
            None => spec.data.clone().unwrap_or_default(),
        };
        let parsed = drover_template::Template::parse(&text, &spec.left_delimiter, &spec.right_delimiter);
        let id = |given: Option<i32>, usual| given.and_then(|id| id.try_into().ok()).or(usual);
        let access = Access {
            mode: spec.mode().ok_or("its `perms` are not valid")?,
            uid: id(spec.uid, setup.user.as_ref().map(|user| user.uid)),
            gid: id(spec.gid, setup.user.as_ref().map(|user| user.gid)),
        };
        let file = digests.and_then(|digests| place.read().ok().filter(|bytes| digest(bytes) == digests.text));
        let variables = file.as_ref().filter(|_| spec.env).and_then(|bytes| read_env_file(bytes).ok());
        Ok(Self {
            spec: spec.clone(),
            standing: Standing::Untried,
            has_file: file.is_some(),
            parsed: parsed.map_err(|error| error.to_string())?,
            place,
            access,
            digests,
            variables: variables.unwrap_or_default(),
            seen: Seen::default(),
            patience: None,
            sources: BTreeSet::new(),
        })
    }

    pub(super) fn is_unanswered(&self) -> bool {
        self.seen.inputs.values().any(Option::is_none)
    }

    /// Returns whether that changes what the task had.
    fn write(&mut self, text: &[u8]) -> Result<bool, String> {
        let seen = serde_json::json!([self.seen.inputs.values().collect::<Vec<_>>(), self.seen.variables]).to_string();
        let (old, new) = (self.digests, Digests { seen: digest(seen.as_bytes()), text: digest(text) });
        let (same_inputs, same_text) = old.map_or((false, false), |old| (old.seen == new.seen, old.text == new.text));
        if !self.has_file || !same_inputs {
            let variables =
                if self.spec.env { read_env_file(text).map_err(|error| error.to_string())? } else { Texts::new() };
            if !self.has_file || !same_text {
                self.place.write(text, self.access).map_err(|error| format!("cannot write it: {error}"))?;
            }
            (self.digests, self.variables, self.has_file) = (Some(new), variables, true);
        }
        self.sources = self.seen.inputs.keys().cloned().collect();
        if self.spec.once {
            self.seen = Seen::default();
            self.sources.retain(|input| matches!(input, Input::Secret { .. }));
        }
        Ok(old.is_some() && !same_inputs && !same_text && !self.spec.once)
    }
}
