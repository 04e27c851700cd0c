//! The text of a policy, in HCL or JSON, read into rules.

use std::collections::BTreeSet;

use drover_hcl::{Block, Body, Colour, Diagnostic, Name, Node, Sources};
use drover_model::DEFAULT_NAMESPACE;
use drover_model::acl::Capability::{self, *};
use drover_model::acl::{Resource, Rule};

use crate::error::{Error, Result};

/// What one kind of block may say.
struct Kind {
    resource: Resource,
    labelled: bool,
    /// The values of `policy` besides `deny`, and what each is short for.
    policies: &'static [(&'static str, &'static [Capability])],
    /// The values in `capabilities` besides `deny`.
    capabilities: &'static [Capability],
}

const READ_WRITE: &[(&str, &[Capability])] = &[("read", &[Read]), ("write", &[Read, Write])];

const fn single(resource: Resource, policies: &'static [(&'static str, &'static [Capability])]) -> Kind {
    Kind { resource, labelled: false, policies, capabilities: &[] }
}

#[rustfmt::skip]
static KINDS: [Kind; 8] = [
    Kind {
        resource: Resource::Namespace,
        labelled: true,
        policies: &[
            ("read", &[
                ListJobs, ParseJob, ReadJob, HostVolumeRead, ListScalingPolicies, ReadScalingPolicy, ReadJobScaling,
            ]),
            ("write", &[
                ListJobs, ParseJob, ReadJob, SubmitJob, DispatchJob, ReadFs, AllocExec, AllocLifecycle, CsiWriteVolume,
                CsiMountVolume, HostVolumeWrite, ListScalingPolicies, ReadScalingPolicy, ReadJobScaling, ScaleJob,
                SubmitRecommendation,
            ]),
            ("scale", &[ListScalingPolicies, ReadScalingPolicy, ReadJobScaling, ScaleJob, ReadJob, SubmitRecommendation]),
        ],
        capabilities: &[
            ListJobs, ParseJob, ReadJob, SubmitJob, DispatchJob, ReadLogs, ReadFs, AllocExec, AllocNodeExec,
            AllocLifecycle, CsiRegisterPlugin, CsiWriteVolume, CsiReadVolume, CsiListVolume, CsiMountVolume,
            HostVolumeCreate, HostVolumeDelete, HostVolumeRead, HostVolumeRegister, HostVolumeWrite,
            ListScalingPolicies, ReadScalingPolicy, ReadJobScaling, ScaleJob, SentinelOverride, SubmitRecommendation,
        ],
    },
    Kind {
        resource: Resource::NodePool,
        labelled: true,
        policies: &[("read", &[Read]), ("write", &[Read, Write, Delete])],
        capabilities: &[Read, Write, Delete],
    },
    Kind {
        resource: Resource::HostVolume,
        labelled: true,
        policies: &[("read", &[MountReadonly]), ("write", &[MountReadwrite])],
        capabilities: &[MountReadonly, MountReadwrite],
    },
    single(Resource::Node, READ_WRITE),
    single(Resource::Agent, READ_WRITE),
    single(Resource::Operator, READ_WRITE),
    single(Resource::Quota, READ_WRITE),
    single(Resource::Plugin, &[("list", &[List]), ("read", &[List, Read]), ("write", &[List, Read, Write])]),
];

/// Whoever has the first has the others. An entry comes before those of the capabilities that it implies.
const IMPLIED: &[(Capability, &[Capability])] = &[
    (SubmitJob, &[ParseJob]),
    (ReadFs, &[ReadLogs]),
    (ListJobs, &[CsiListVolume]),
    (ReadJob, &[CsiReadVolume]),
    (CsiWriteVolume, &[CsiReadVolume]),
    (CsiMountVolume, &[CsiReadVolume]),
    (CsiReadVolume, &[CsiListVolume]),
    (HostVolumeWrite, &[HostVolumeRegister, HostVolumeDelete]),
    (HostVolumeRegister, &[HostVolumeCreate]),
    (HostVolumeCreate, &[HostVolumeRead]),
    (MountReadwrite, &[MountReadonly]),
];

/// Every mistake for which the rules of a policy would be refused.
pub fn check_policy(name: &str, text: &str) -> Result<(), String> {
    read(name, text).map(drop).map_err(|error| error.message)
}

/// The rules in `text`, or all of its mistakes, shown in a file called `name`.
pub(crate) fn read(name: &str, text: &str) -> Result<Vec<Rule>> {
    let mut sources = Sources::default();
    let file = sources.add(name, text);
    let parsed = drover_hcl::read(&sources, file);
    let mut reader = Reader { rules: Vec::new(), mistakes: parsed.diagnostics };
    reader.policy(&parsed.body);
    if reader.rules.is_empty() && reader.mistakes.is_empty() {
        return Err(Error::invalid("the policy has no rules"));
    }
    match reader.mistakes.iter().any(Diagnostic::is_error) {
        true => {
            // Whoever shows a refusal says that it is an error.
            Err(Error::invalid(sources.render(&reader.mistakes, Colour::Plain).trim_start_matches("error: ")))
        }
        false => Ok(reader.rules),
    }
}

struct Reader {
    rules: Vec<Rule>,
    mistakes: Vec<Diagnostic>,
}

impl Reader {
    fn policy(&mut self, body: &Body) {
        let names = KINDS.each_ref().map(|kind| kind.resource.to_string());
        self.expect_only(body, &names.each_ref().map(String::as_str));
        for (kind, name) in KINDS.iter().zip(&names) {
            for block in self.blocks(body, name, kind.labelled) {
                self.rule(kind, &block);
            }
        }
    }

    fn rule(&mut self, kind: &Kind, block: &Block) {
        let is_namespace = kind.resource == Resource::Namespace;
        let pattern = match &block.labels[..] {
            [] if is_namespace => DEFAULT_NAMESPACE,
            [] if !kind.labelled => "",
            [label] if kind.labelled && !label.text.is_empty() => &label.text,
            _ if kind.labelled => return self.mistake(&block.kind, "this block needs one label: a name or a glob"),
            _ => return self.mistake(&block.kind, "this block takes no label"),
        };
        let keys = [
            ("policy", !kind.policies.is_empty()),
            ("capabilities", !kind.capabilities.is_empty()),
            ("variables", is_namespace),
        ];
        self.expect_only(&block.body, &keys.iter().filter(|(_, has)| *has).map(|(key, _)| *key).collect::<Vec<_>>());
        if block.body.attributes.is_empty() && block.body.blocks.is_empty() {
            self.mistake(&block.kind, "this block neither grants nor denies anything");
        }
        let capabilities = self.capabilities(kind, &block.body);
        self.rules.push(Rule { resource: kind.resource.clone(), pattern: pattern.to_owned(), capabilities });
        if is_namespace {
            self.variables(pattern, &block.body);
        }
    }

    fn variables(&mut self, namespace: &str, body: &Body) {
        let resource = Resource::Variables(namespace.to_owned());
        let kind = Kind { resource, labelled: true, policies: &[], capabilities: &[List, Read, Write, Destroy] };
        for variables in self.blocks(body, "variables", false) {
            self.expect_only(&variables.body, &["path"]);
            for path in self.blocks(&variables.body, "path", true) {
                match path.labels.first() {
                    Some(label) if label.text.starts_with('/') => {
                        self.mistake(label, "no variable's path starts with /")
                    }
                    _ => self.rule(&kind, &path),
                }
            }
        }
    }

    fn capabilities(&mut self, kind: &Kind, body: &Body) -> BTreeSet<Capability> {
        let mut granted = BTreeSet::new();
        for attribute in body.attributes.iter().filter(|attribute| !attribute.value.is_absent()) {
            let node = &attribute.value;
            match attribute.name.text.to_ascii_lowercase().as_str() {
                "policy" if !kind.policies.is_empty() => {
                    let known = kind.policies.iter().map(|&(name, short_for)| (name.to_owned(), short_for));
                    granted.extend(self.choose(node, "policy", known).unwrap_or_default());
                }
                "capabilities" if !kind.capabilities.is_empty() => {
                    for item in self.note(node.list()).unwrap_or_default() {
                        let known = kind.capabilities.iter().map(|one| (one.to_string(), std::slice::from_ref(one)));
                        granted.extend(self.choose(item, "capability", known).unwrap_or_default());
                    }
                }
                _ => {}
            }
        }
        for (capability, implied) in IMPLIED {
            if granted.contains(capability) {
                granted.extend(*implied);
            }
        }
        granted
    }

    fn choose(
        &mut self,
        node: &Node,
        what: &str,
        known: impl Iterator<Item = (String, &'static [Capability])>,
    ) -> Option<&'static [Capability]> {
        let known: Vec<_> = known.chain([(Deny.to_string(), &[Deny][..])]).collect();
        let word = self.note(node.text())?.plain();
        let found = known.iter().find(|(name, _)| *name == word).map(|(_, capabilities)| *capabilities);
        self.note(found.ok_or_else(|| {
            let names = known.iter().map(|(name, _)| name.as_str());
            Diagnostic::error(node.span, format!("there is no {what} {word:?} here")).suggest(&word, names)
        }))
    }

    /// The blocks called `name`, written as blocks or, as JSON must, as objects.
    fn blocks(&mut self, body: &Body, name: &str, labelled: bool) -> Vec<Block> {
        let mut blocks: Vec<_> = body.blocks.iter().filter(|block| block.kind.is(name)).cloned().collect();
        for attribute in body.attributes.iter().filter(|attribute| attribute.name.is(name)) {
            blocks.extend(self.note(attribute.to_blocks(labelled.into())).unwrap_or_default());
        }
        blocks
    }

    fn expect_only(&mut self, body: &Body, known: &[&str]) {
        let names =
            body.attributes.iter().map(|attribute| &attribute.name).chain(body.blocks.iter().map(|block| &block.kind));
        for name in names.filter(|name| !known.iter().any(|key| name.is(key))) {
            let mistake = Diagnostic::error(name.span, format!("a policy has no {:?} here", name.text));
            self.mistakes.push(mistake.suggest(&name.text, known.iter().copied()));
        }
        for block in body.blocks.iter().filter(|block| block.kind.is("policy") || block.kind.is("capabilities")) {
            self.mistake(&block.kind, "this is not a block: give it a value with `=`");
        }
    }

    fn mistake(&mut self, name: &Name, message: &str) {
        self.mistakes.push(Diagnostic::error(name.span, message));
    }

    fn note<T>(&mut self, result: Result<T, Diagnostic>) -> Option<T> {
        result.map_err(|mistake| self.mistakes.push(mistake)).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HCL: &str = r#"
        namespace "shop-*" {
          capabilities = ["read-fs"]
          variables {
            path "keys/*" { capabilities = ["read"] }
          }
        }
        node { policy = "write" }
    "#;

    #[test]
    fn shorthands_and_implied_capabilities_are_spelt_out() {
        let rule = |resource, pattern: &str, granted: [Capability; 2]| Rule {
            resource,
            pattern: pattern.into(),
            capabilities: granted.into(),
        };
        let expected = [
            rule(Resource::Namespace, "shop-*", [ReadFs, ReadLogs]),
            rule(Resource::Variables("shop-*".into()), "keys/*", [Read, Read]),
            rule(Resource::Node, "", [Read, Write]),
        ];
        assert_eq!(read("p", HCL).unwrap(), expected);
    }

    #[test]
    fn json_and_a_file_saved_on_windows_give_the_same_rules() {
        let json = r#"{"node": {"policy": "write"}, "namespace": {"shop-*":
            {"capabilities": ["read-fs"], "variables": {"path": {"keys/*": {"capabilities": ["read"]}}}}}}"#;
        assert_eq!(read("p", json), read("p", HCL));
        assert_eq!(read("p", &format!("\u{feff}{}", HCL.replace('\n', "\r\n"))), read("p", HCL));
    }

    #[test]
    fn write_does_not_open_a_shell_on_the_node() {
        let rules = read("p", "namespace {\n policy = \"write\"\n}").unwrap();
        assert_eq!(rules[0].pattern, "default");
        assert!(rules[0].capabilities.contains(&AllocExec) && !rules[0].capabilities.contains(&AllocNodeExec));
    }

    #[test]
    fn every_mistake_is_shown_with_its_line_and_a_suggestion() {
        let text =
            "namespace \"a\" {\n capabilities = [\"read-jobs\"]\n}\nnodes {\n}\nagent {\n policy = \"scale\"\n}\n";
        let message = read("viewer", text).unwrap_err().message;
        for part in ["viewer:2", "read-job`", "viewer:4", "node`", "viewer:7"] {
            assert!(message.replace('"', "`").contains(part), "{part} is not in {message}");
        }
        assert_eq!(read("p", "# nothing\n").unwrap_err().message, "the policy has no rules");
    }
}
