//! From the text of a file to the arguments that its task is started with.

use drover_jobspec::{Options, check};
use drover_model::job::interpolate::{Inputs, Scope};
use drover_model::job::{NodeFacts, RawExecConfig, Target, Texts};

use crate::{job_of, with_lines};

struct Node;

impl NodeFacts for Node {
    fn fact(&self, target: &Target) -> Option<&str> {
        (*target == Target::Datacenter).then_some("north")
    }
}

fn arguments(in_group: &str, in_task: &str, args: &str) -> Vec<String> {
    let text = with_lines(in_group, &format!("{in_task}\nconfig {{\ncommand = \"echo\"\nargs = [{args}]\n}}"));
    let job = job_of(check("job.hcl", &text, &Options::default()));
    let group = &job.groups[0];
    let task = &job.groups[0].tasks[0];
    let given = group.ports().map(|port| (format!("NOMAD_PORT_{}", port.label), port.value.to_string())).collect();
    let meta = job.meta_of(group, task);
    let inherited = Texts::new();
    let inputs = Inputs { node: &Node, inherited: &inherited, given: &given, meta: &meta, env: &task.env };
    let mut scope = Scope::resolve(inputs).expect("the names resolve");
    let config = RawExecConfig::read(&task.config).expect("the job was checked");
    config.args.iter().map(|argument| scope.fill(argument).expect("the names resolve").into_exposed()).collect()
}

#[test]
fn an_escape_is_undone_exactly_once() {
    let args = arguments("", "env { berry = \"known\" }", r#""in %%{total}", "berry=sloe; echo $${berry}""#);
    assert_eq!(args, ["in %{total}", "berry=sloe; echo ${berry}"]);
}

#[test]
fn a_shells_own_expansions_reach_the_shell() {
    let script = "${WHO} ${NOPE:-none} ${F%%.*} ${#A[@]}";
    assert_eq!(arguments("", "", &format!("\"{script} ${{node.datacenter}}\"")), [format!("{script} north")]);
}

#[test]
fn values_may_build_on_each_other_in_any_order() {
    let meta = "meta {\naisle = \"${NOMAD_META_zone}/4\"\nzone = \"${node.datacenter}\"\n}";
    let env = "env {\nA = \"${B}-a\"\nB = \"${NOMAD_META_aisle}-b\"\n}";
    assert_eq!(arguments(meta, env, "\"${A}\""), ["north/4-b-a"]);
}

#[test]
fn a_dashed_port_label_has_two_spellings() {
    let network = "network {\nport \"admin-ui\" { static = 8100 }\n}";
    assert_eq!(arguments(network, "", r#""${NOMAD_PORT_admin-ui}", "${NOMAD_PORT_admin_ui}""#), ["8100", "8100"]);
}
