//! Collects one group's hard constraints from its job, each with its source line.

use drover_model::alloc::service::CONSUL_SERVICES_ATTRIBUTE;
use drover_model::consul::DefaultIdentities;
use drover_model::job::{
    CNI_PREFIX, Constraint, FieldPath, Glob, Group, Provider, Rule as ParsedRule, Selector, Service, SourceLine, Target,
};
use drover_model::node::DriverHealth;
use drover_model::node::admission::{Restricted, is_reserved_cni_argument};
use drover_model::privilege::Privilege;
use drover_model::reason::{Condition, Requirement};
use drover_model::version::JobVersion;
use drover_model::volume::VolumeRequest;
use drover_model::{ALL_POOL, Format};

use crate::profile::NodeProfile;

/// How many characters of a user's or a node's text a reason repeats. Reasons are stored, so they must stay small.
const TEXT_MAX: usize = 200;
/// The text of the rule that keeps a job off nodes whose release would misread it.
pub(crate) const UPGRADED: &str = "a node whose drover has been upgraded";

/// A hard constraint: how it is shown to users, and how it is tested.
pub(crate) struct Rule {
    pub(crate) condition: Condition,
    pub(crate) test: RuleTest,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum RuleTest {
    Filter(Filter),
    Beside(Glob),
    AwayFrom(Glob),
    DistinctLimit(DistinctLimit),
}

/// A test that depends only on a node's own description.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Filter {
    Pool(String),
    Datacenters(Vec<Glob>),
    Driver(String),
    Consul,
    Vault,
    /// The node lets jobs of this namespace use the feature.
    Trust(String, Restricted),
    Reads(Format),
    Permit(String, Privilege),
    Network(String),
    Volume(VolumeRequest),
    Select(Selector),
}

/// `distinct_hosts` or `distinct_property`.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct DistinctLimit {
    /// Whether the allocations of the job's other groups count too.
    pub(crate) whole_job: bool,
    /// The attribute to count by. `None` counts by node.
    pub(crate) per: Option<Target>,
    pub(crate) max: u32,
}

/// The rules of the group at `position`.
pub(crate) fn rules_of(version: &JobVersion, position: usize) -> Vec<Rule> {
    let job = &version.job;
    let mut rules = Vec::new();
    let mut add = |path: FieldPath, requirement, test| {
        if !rules.iter().any(|rule: &Rule| rule.test == test) {
            rules.push(Rule { condition: Condition { requirement, at: locate(version, &path) }, test });
        }
    };
    let pool = Filter::Pool(job.node_pool.clone());
    add(FieldPath::root().field("NodePool"), Requirement::Pool(job.node_pool.clone()), RuleTest::Filter(pool));
    let datacenters = Filter::Datacenters(job.datacenters.iter().map(|name| Glob::new(name)).collect());
    let requirement = Requirement::Datacenters(job.datacenters.clone());
    add(FieldPath::root().field("Datacenters"), requirement, RuleTest::Filter(datacenters));
    for (index, (path, constraint)) in job.constraints_of(position).into_iter().enumerate() {
        let (text, test) = read(constraint, index < job.constraints.len());
        add(path, Requirement::Constraint(truncated(&text)), test);
    }
    for (path, task) in FieldPath::group(position).each("Tasks", &job.groups[position].tasks) {
        let driver = Filter::Driver(task.driver.clone());
        let requirement = match job.unit.as_ref().and_then(|unit| unit.needs_systemd.as_ref()) {
            Some(directive) => Requirement::Constraint(format!("systemd, for {directive}")),
            None => Requirement::Driver(task.driver.clone()),
        };
        add(path.field("Driver"), requirement, RuleTest::Filter(driver));
        for (key, privilege) in task.privileges() {
            let filter = Filter::Permit(task.driver.clone(), privilege.clone());
            let requirement = Requirement::Privilege { driver: task.driver.clone(), permit: privilege };
            add(path.field("Config").field(key), requirement, RuleTest::Filter(filter));
        }
    }
    let group = &job.groups[position];
    let path = FieldPath::group(position);
    if let Some(mode) = group.own_network().map(|network| &network.mode) {
        let path = path.field("Networks").index(0).field("Mode");
        add(path, Requirement::Network(truncated(mode)), RuleTest::Filter(Filter::Network(mode.clone())));
    }
    for (name, volume) in group.volumes.iter().filter(|(_, volume)| !volume.per_alloc) {
        let request = volume.request(&job.namespace, 0);
        add(
            path.field("Volumes").field(name),
            Requirement::Volume(request.clone()),
            RuleTest::Filter(Filter::Volume(request)),
        );
    }
    if job.node_format() > Format::Two {
        let requirement = Requirement::Constraint(UPGRADED.into());
        add(path.clone(), requirement, RuleTest::Filter(Filter::Reads(job.node_format())));
    }
    if let Some((path, _)) = consul_services(group, &path).next() {
        add(path, Requirement::Consul, RuleTest::Filter(Filter::Consul));
    }
    if let Some((path, _)) = path.each("Tasks", &group.tasks).find(|(_, task)| task.vault.is_some()) {
        add(path.field("Vault"), Requirement::Vault, RuleTest::Filter(Filter::Vault));
    }
    for (path, feature) in restricted(group, &path) {
        let filter = Filter::Trust(job.namespace.clone(), feature.clone());
        add(path, Requirement::Trust { namespace: job.namespace.clone(), feature }, RuleTest::Filter(filter));
    }
    rules
}

/// The services that need Consul, of the group at `path` and of its tasks.
fn consul_services<'a>(group: &'a Group, path: &FieldPath) -> impl Iterator<Item = (FieldPath, &'a Service)> {
    let of_tasks = path.each("Tasks", &group.tasks).flat_map(|(path, task)| path.each("Services", &task.services));
    path.each("Services", &group.services).chain(of_tasks).filter(|(_, service)| service.provider == Provider::Consul)
}

/// What a node may allow only to its trusted namespaces, in the group at `path`.
fn restricted(group: &Group, path: &FieldPath) -> Vec<(FieldPath, Restricted)> {
    let mut found = Vec::new();
    if let Some(network) = group.own_network().filter(|network| network.mode.starts_with(CNI_PREFIX)) {
        let path = path.field("Networks").index(0);
        found.push((path.field("Mode"), Restricted::CniNetwork(truncated(&network.mode))));
        if network.cni.iter().flat_map(|cni| cni.args.keys()).any(|name| is_reserved_cni_argument(name)) {
            found.push((path.field("CNI"), Restricted::CniArgument));
        }
    }
    if group.has_sandbox_in_host_network() {
        found.push((path.clone(), Restricted::SandboxInHostNetwork));
    }
    let without_identity = consul_services(group, path).find(|(_, service)| service.identity.is_none());
    found.extend(without_identity.map(|(path, _)| (path, Restricted::ConsulService)));
    for (path, task) in path.each("Tasks", &group.tasks) {
        found.extend(task.restricted().into_iter().map(|(key, feature)| (path.field("Config").field(key), feature)));
        if DefaultIdentities::NONE.of_task(group, task).is_none()
            && let Some((path, _)) =
                path.each("Templates", &task.templates).find(|(_, template)| template.reads_consul())
        {
            let has_consul_block = task.consul.is_some() || group.consul.is_some();
            found.push((path, Restricted::ConsulTemplate { has_consul_block }));
        }
    }
    found
}

pub(crate) fn locate(version: &JobVersion, path: &FieldPath) -> Option<SourceLine> {
    version.source.as_ref()?.lines.locate(path)
}

/// `text`, truncated to [`TEXT_MAX`] characters.
pub(crate) fn truncated(text: &str) -> String {
    match text.char_indices().nth(TEXT_MAX) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

fn read(constraint: &Constraint, whole_job: bool) -> (String, RuleTest) {
    match constraint.rule() {
        Ok(ParsedRule::Select(selector)) => (selector.to_string(), RuleTest::Filter(Filter::Select(selector))),
        Ok(ParsedRule::DistinctHosts) => {
            ("distinct_hosts".into(), RuleTest::DistinctLimit(DistinctLimit { whole_job, per: None, max: 1 }))
        }
        Ok(ParsedRule::DistinctProperty { target, limit }) => (
            format!("at most {limit} for each {target}"),
            RuleTest::DistinctLimit(DistinctLimit { whole_job, per: Some(target), max: limit }),
        ),
        Ok(ParsedRule::Beside(peer)) => (format!("beside {:?}", peer.as_str()), RuleTest::Beside(peer)),
        Ok(ParsedRule::AwayFrom(peer)) => (format!("away_from {:?}", peer.as_str()), RuleTest::AwayFrom(peer)),
        Err(error) => {
            (format!("a rule that cannot be read ({error})"), RuleTest::Filter(Filter::Select(Selector::Any(vec![]))))
        }
    }
}

impl RuleTest {
    /// The node attributes that the test reads.
    pub(crate) fn targets(&self) -> Vec<Target> {
        match self {
            Self::Filter(Filter::Pool(_)) => vec![Target::Pool],
            Self::Filter(Filter::Datacenters(_)) => vec![Target::Datacenter],
            Self::Filter(Filter::Select(selector)) => selector.targets().into_iter().cloned().collect(),
            Self::Filter(Filter::Network(_) | Filter::Volume(_) | Filter::Reads(_)) => Vec::new(),
            Self::Filter(Filter::Vault | Filter::Trust(..)) => Vec::new(),
            Self::DistinctLimit(limit) => limit.per.iter().cloned().collect(),
            Self::Filter(Filter::Consul | Filter::Driver(_) | Filter::Permit(..))
            | Self::Beside(_)
            | Self::AwayFrom(_) => Vec::new(),
        }
    }

    /// Whether allocations already on `node`, which fails this test, must leave. Attributes and driver health can flap,
    /// so they only block new placements.
    pub(crate) fn displaces_from(&self, node: &NodeProfile) -> bool {
        match self {
            Self::Filter(Filter::Consul | Filter::Driver(_) | Filter::Permit(..) | Filter::Network(_))
            | Self::Filter(Filter::Reads(_) | Filter::Vault | Filter::Trust(..))
            | Self::DistinctLimit(DistinctLimit { per: Some(Target::Attr(_)), .. }) => false,
            Self::Filter(Filter::Select(selector)) => matches_ignoring_attributes(selector, node) == Some(false),
            _ => true,
        }
    }
}

/// Whether `node` matches, or `None` if that depends on its attributes.
fn matches_ignoring_attributes(selector: &Selector, node: &NodeProfile) -> Option<bool> {
    let decided_by = |parts: &[Selector], decisive: bool| {
        let answers: Vec<_> = parts.iter().map(|part| matches_ignoring_attributes(part, node)).collect();
        if answers.contains(&Some(decisive)) { Some(decisive) } else { (!answers.contains(&None)).then_some(!decisive) }
    };
    match selector {
        Selector::Not(inner) => matches_ignoring_attributes(inner, node).map(|matches| !matches),
        Selector::All(parts) => decided_by(parts, false),
        Selector::Any(parts) => decided_by(parts, true),
        term => {
            (!term.targets().iter().any(|target| matches!(target, Target::Attr(_)))).then(|| term.matches(&node.facts))
        }
    }
}

impl Filter {
    pub(crate) fn admits(&self, node: &NodeProfile) -> bool {
        let info = &node.info;
        match self {
            Self::Pool(pool) => pool == ALL_POOL || *pool == info.pool,
            Self::Datacenters(names) => names.iter().any(|name| name.matches(&info.datacenter)),
            Self::Driver(driver) => info.drivers.get(driver) == Some(&DriverHealth::Healthy),
            Self::Permit(driver, privilege) => {
                info.privileges.get(driver).is_some_and(|granted| granted.contains(privilege))
            }
            Self::Network(mode) => info.networks.get(mode) == Some(&DriverHealth::Healthy),
            Self::Volume(request) => request.on(info).is_ok(),
            Self::Consul => info.attributes.contains_key(CONSUL_SERVICES_ATTRIBUTE),
            Self::Vault => info.admission.as_ref().is_none_or(|settings| settings.has_vault),
            Self::Trust(namespace, feature) => {
                info.admission.as_ref().is_none_or(|settings| settings.allows(namespace, feature))
            }
            Self::Reads(format) => info.format() >= *format,
            Self::Select(selector) => selector.matches(&node.facts),
        }
    }
}
