//! What a namespace allows, and what it leaves behind.

use drover_model::DeploymentId;
use drover_model::acl::{AllowDenyList, Namespace, Policy};
use drover_model::deployment::DeploymentUpdate;
use drover_model::variable::Attachment;

use super::*;
use crate::AccessCommand;

const TEAM: &str = "red-team";

fn with_namespace(namespace: Namespace) -> Fixture {
    let mut fixture = Fixture::new("service");
    fixture.apply(Command::Access(AccessCommand::PutNamespace(Namespace { name: TEAM.into(), ..namespace })));
    fixture
}

fn delete() -> Command {
    Command::Access(AccessCommand::DeleteNamespace(TEAM.into()))
}

#[test]
fn a_deleted_namespace_leaves_nothing_for_a_later_one_of_its_name() {
    let mut fixture = with_namespace(Namespace::default());
    let key = JobKey::new(TEAM, "web");
    fixture.register(Job { namespace: TEAM.into(), ..job("service", "first") });
    let revision = fixture.state.job(&key).unwrap().current.revision();
    let open =
        DeploymentUpdate::Open { id: DeploymentId::from_bits(1), groups: Default::default(), stable_revision: None };
    fixture.apply(Command::Plan(Plan { step: Some(Box::new(open)), ..Plan::empty(key.clone(), revision) }));
    fixture.apply(Command::StopJob { job: key.clone(), purge: true, skip_delays: false, eval: fixture.next_eval() });
    assert_eq!(fixture.state.deployments_of_job(&key).count(), 1);

    fixture.apply(delete());
    let everything = format!("{:?}", fixture.state);
    assert!(!everything.contains(TEAM), "{everything}");
}

#[test]
fn a_namespace_with_attached_policies_is_not_deleted_unless_an_old_log_says_so() {
    let mut fixture = with_namespace(Namespace::default());
    assert_eq!(fixture.state.admit(&delete()), Ok(()));
    fixture.apply(Command::Access(AccessCommand::PutPolicy(Policy {
        name: "secrets".into(),
        description: String::new(),
        source: String::new(),
        rules: Vec::new(),
        attachment: Some(Attachment { namespace: TEAM.into(), job: Some("web".into()), group: None, task: None }),
    })));
    assert_eq!(
        fixture.state.admit(&delete()).unwrap_err().to_string(),
        r#"namespace "red-team" still has ACL policies attached to its jobs: delete "secrets" first"#
    );
    fixture.apply(delete());
}

#[test]
fn containers_that_publish_ports_are_not_in_the_host_network() {
    let is_allowed = |disabled: &str, tasks: &[&serde_json::Value]| {
        let network_modes = AllowDenyList { disabled: vec![disabled.into()], ..AllowDenyList::default() };
        let fixture = with_namespace(Namespace { network_modes, ..Namespace::default() });
        let group = json!({"Name": "g", "Networks": [{"DynamicPorts": [{"Label": "http"}]}], "Tasks": tasks});
        let job = Job::from_json(&json!({"ID": "web", "Namespace": TEAM, "TaskGroups": [group]})).unwrap();
        fixture.state.check_capabilities(&job).is_ok()
    };
    let container = json!({"Name": "a", "Driver": "docker", "Config": {"image": "app"}});
    let host_container = json!({"Name": "b", "Driver": "docker", "Config": {"image": "app", "network_mode": "host"}});
    let process = json!({"Name": "c", "Driver": "exec", "Config": {"command": "app"}});
    assert!(is_allowed("host", &[&container]));
    assert!(!is_allowed("bridge", &[&container]));
    assert!(!is_allowed("host", &[&container, &host_container]));
    assert!(!is_allowed("host", &[&container, &process]));
}
