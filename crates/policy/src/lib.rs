//! Reads the text of an ACL policy, in HCL or JSON, into rules. [`parse`] is the entry point.

use std::collections::BTreeSet;

use drover_hcl::{Block, Body, Colour, Diagnostic, Name, Node, Sources};
use drover_model::DEFAULT_NAMESPACE;
use drover_model::acl::Capability::{self, *};
use drover_model::acl::{Resource, Rule};

/// What one kind of block may say.
struct BlockKind {
    resource: Resource,
    labelled: bool,
    /// The values of `policy` besides `deny`, and what each is short for.
    policies: &'static [(&'static str, &'static [Capability])],
    /// The values in `capabilities` besides `deny`.
    capabilities: &'static [Capability],
}

const READ_WRITE: &[(&str, &[Capability])] = &[("read", &[Read]), ("write", &[Read, Write])];

/// A resource of which there is only one, so its block has no label.
const fn singleton(resource: Resource, policies: &'static [(&'static str, &'static [Capability])]) -> BlockKind {
    BlockKind { resource, labelled: false, policies, capabilities: &[] }
}

#[rustfmt::skip]
static BLOCK_KINDS: [BlockKind; 8] = [
    BlockKind {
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
    BlockKind {
        resource: Resource::NodePool,
        labelled: true,
        policies: &[("read", &[Read]), ("write", &[Read, Write, Delete])],
        capabilities: &[Read, Write, Delete],
    },
    BlockKind {
        resource: Resource::HostVolume,
        labelled: true,
        policies: &[("read", &[MountReadonly]), ("write", &[MountReadwrite])],
        capabilities: &[MountReadonly, MountReadwrite],
    },
    singleton(Resource::Node, READ_WRITE),
    singleton(Resource::Agent, READ_WRITE),
    singleton(Resource::Operator, READ_WRITE),
    singleton(Resource::Quota, READ_WRITE),
    singleton(Resource::Plugin, &[("list", &[List]), ("read", &[List, Read]), ("write", &[List, Read, Write])]),
];

/// The first capability implies the others. An entry comes before those of the capabilities that it implies.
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

/// Why a policy is refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    #[error("the policy has no rules")]
    Empty,
    /// `report` shows every mistake, each with its line.
    #[error("{report}")]
    Invalid { report: String },
}

/// The rules in `text`. Mistakes are shown as being in a file called `name`.
pub fn parse(name: &str, text: &str) -> Result<Vec<Rule>, PolicyError> {
    let mut sources = Sources::default();
    let file = sources.add(name, text);
    let parsed = drover_hcl::read(&sources, file);
    let mut reader = Reader { rules: Vec::new(), diagnostics: parsed.diagnostics };
    reader.policy(&parsed.body);
    if reader.rules.is_empty() && reader.diagnostics.is_empty() {
        return Err(PolicyError::Empty);
    }
    if reader.diagnostics.iter().any(Diagnostic::is_error) {
        let report = sources.render(&reader.diagnostics, Colour::Plain);
        // Drop the first label: whoever prints the error adds one.
        return Err(PolicyError::Invalid { report: report.trim_start_matches("error: ").to_owned() });
    }
    Ok(reader.rules)
}

struct Reader {
    rules: Vec<Rule>,
    diagnostics: Vec<Diagnostic>,
}

impl Reader {
    fn policy(&mut self, body: &Body) {
        let names = BLOCK_KINDS.each_ref().map(|kind| kind.resource.to_string());
        self.expect_only(body, &names.each_ref().map(String::as_str));
        for (kind, name) in BLOCK_KINDS.iter().zip(&names) {
            for block in self.blocks(body, name, kind.labelled) {
                self.rule(kind, &block);
            }
        }
    }

    fn rule(&mut self, kind: &BlockKind, block: &Block) {
        let is_namespace = kind.resource == Resource::Namespace;
        let pattern = match &block.labels[..] {
            [] if is_namespace => DEFAULT_NAMESPACE,
            [] if !kind.labelled => "",
            [label] if kind.labelled && !label.text.is_empty() => &label.text,
            _ if kind.labelled => return self.error(&block.kind, "this block needs one label: a name or a glob"),
            _ => return self.error(&block.kind, "this block takes no label"),
        };
        let keys = [
            ("policy", !kind.policies.is_empty()),
            ("capabilities", !kind.capabilities.is_empty()),
            ("variables", is_namespace),
        ];
        self.expect_only(&block.body, &keys.iter().filter(|(_, has)| *has).map(|(key, _)| *key).collect::<Vec<_>>());
        if block.body.attributes.is_empty() && block.body.blocks.is_empty() {
            self.error(&block.kind, "this block neither grants nor denies anything");
        }
        let capabilities = self.capabilities(kind, &block.body);
        self.rules.push(Rule { resource: kind.resource.clone(), pattern: pattern.to_owned(), capabilities });
        if is_namespace {
            self.variables(pattern, &block.body);
        }
    }

    fn variables(&mut self, namespace: &str, body: &Body) {
        let resource = Resource::Variables(namespace.to_owned());
        let kind = BlockKind { resource, labelled: true, policies: &[], capabilities: &[List, Read, Write, Destroy] };
        for variables in self.blocks(body, "variables", false) {
            self.expect_only(&variables.body, &["path"]);
            for path in self.blocks(&variables.body, "path", true) {
                match path.labels.first() {
                    Some(label) if label.text.starts_with('/') => self.error(label, "no variable's path starts with /"),
                    _ => self.rule(&kind, &path),
                }
            }
        }
    }

    fn capabilities(&mut self, kind: &BlockKind, body: &Body) -> BTreeSet<Capability> {
        let mut granted = BTreeSet::new();
        for attribute in body.attributes.iter().filter(|attribute| !attribute.value.is_absent()) {
            let node = &attribute.value;
            match attribute.name.text.to_ascii_lowercase().as_str() {
                "policy" if !kind.policies.is_empty() => {
                    let known = kind.policies.iter().map(|&(name, short_for)| (name.to_owned(), short_for));
                    granted.extend(self.choose(node, "policy", known).unwrap_or_default());
                }
                "capabilities" if !kind.capabilities.is_empty() => {
                    for item in self.or_report(node.list()).unwrap_or_default() {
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
        let word = self.or_report(node.text())?.plain();
        let found = known.iter().find(|(name, _)| *name == word).map(|(_, capabilities)| *capabilities);
        self.or_report(found.ok_or_else(|| {
            let names = known.iter().map(|(name, _)| name.as_str());
            Diagnostic::error(node.span, format!("there is no {what} {word:?} here")).suggest(&word, names)
        }))
    }

    /// The blocks called `name`, written as blocks or, as JSON must, as objects.
    fn blocks(&mut self, body: &Body, name: &str, labelled: bool) -> Vec<Block> {
        let mut blocks: Vec<_> = body.blocks.iter().filter(|block| block.kind.is(name)).cloned().collect();
        for attribute in body.attributes.iter().filter(|attribute| attribute.name.is(name)) {
            blocks.extend(self.or_report(attribute.to_blocks(labelled.into())).unwrap_or_default());
        }
        blocks
    }

    fn expect_only(&mut self, body: &Body, known: &[&str]) {
        let names =
            body.attributes.iter().map(|attribute| &attribute.name).chain(body.blocks.iter().map(|block| &block.kind));
        for name in names.filter(|name| !known.iter().any(|key| name.is(key))) {
            let error = Diagnostic::error(name.span, format!("a policy has no {:?} here", name.text));
            self.diagnostics.push(error.suggest(&name.text, known.iter().copied()));
        }
        for block in body.blocks.iter().filter(|block| block.kind.is("policy") || block.kind.is("capabilities")) {
            self.error(&block.kind, "this is not a block: give it a value with `=`");
        }
    }

    fn error(&mut self, name: &Name, message: &str) {
        self.diagnostics.push(Diagnostic::error(name.span, message));
    }

    fn or_report<T>(&mut self, result: Result<T, Diagnostic>) -> Option<T> {
        result.map_err(|error| self.diagnostics.push(error)).ok()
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
        assert_eq!(parse("p", HCL).unwrap(), expected);
    }

    #[test]
    fn json_and_a_file_saved_on_windows_give_the_same_rules() {
        let json = r#"{"node": {"policy": "write"}, "namespace": {"shop-*":
            {"capabilities": ["read-fs"], "variables": {"path": {"keys/*": {"capabilities": ["read"]}}}}}}"#;
        assert_eq!(parse("p", json), parse("p", HCL));
        assert_eq!(parse("p", &format!("\u{feff}{}", HCL.replace('\n', "\r\n"))), parse("p", HCL));
    }

    #[test]
    fn write_does_not_open_a_shell_on_the_node() {
        let rules = parse("p", "namespace {\n policy = \"write\"\n}").unwrap();
        assert_eq!(rules[0].pattern, "default");
        assert!(rules[0].capabilities.contains(&AllocExec) && !rules[0].capabilities.contains(&AllocNodeExec));
    }

    #[test]
    fn every_mistake_is_shown_with_its_line_and_a_suggestion() {
        let text =
            "namespace \"a\" {\n capabilities = [\"read-jobs\"]\n}\nnodes {\n}\nagent {\n policy = \"scale\"\n}\n";
        let message = parse("viewer", text).unwrap_err().to_string();
        for part in ["viewer:2", "read-job`", "viewer:4", "node`", "viewer:7"] {
            assert!(message.replace('"', "`").contains(part), "{part} is not in {message}");
        }
        assert_eq!(parse("p", "# nothing\n").unwrap_err().to_string(), "the policy has no rules");
    }
}
