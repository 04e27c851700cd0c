//! Placement rules as they are written. [`crate::job::Rule`] is their parsed form.

use drover_derive::spec;

/// The `constraint` block: a rule that a node must meet.
#[spec]
pub struct Constraint {
    #[spec(json = "LTarget", run_time)]
    pub attribute: String,
    #[spec(json = "Operand")]
    pub operator: Operator,
    #[spec(json = "RTarget", run_time)]
    pub value: String,
}

/// The `affinity` block: a rule that makes a node more, or less, preferred.
#[spec]
pub struct Affinity {
    #[spec(json = "LTarget", run_time)]
    pub attribute: String,
    #[spec(json = "Operand")]
    pub operator: Operator,
    #[spec(json = "RTarget", run_time)]
    pub value: String,
    /// From -100 to 100, and not zero.
    #[spec(default = 50)]
    pub weight: i32,
}

/// The `spread` block: how to distribute allocations over the values of a node attribute.
#[spec]
pub struct Spread {
    #[spec(run_time)]
    pub attribute: String,
    /// From 1 to 100.
    #[spec(default = 50)]
    pub weight: u32,
    /// If empty, the spread is even.
    #[spec(hcl = "target", json = "SpreadTarget")]
    pub targets: Vec<SpreadTarget>,
}

/// The share of allocations that one value of a spread's attribute should get.
#[spec]
pub struct SpreadTarget {
    #[spec(label)]
    pub value: String,
    pub percent: u32,
}

/// The `operator` of a constraint or affinity. Synonyms have their own variants, so that a job is shown as written.
#[spec]
pub enum Operator {
    #[spec(word = "=")]
    Equal,
    #[spec(word = "==")]
    DoubleEqual,
    Is,
    #[spec(word = "!=")]
    NotEqual,
    Not,
    #[spec(word = "<")]
    Less,
    #[spec(word = "<=")]
    LessOrEqual,
    #[spec(word = ">")]
    Greater,
    #[spec(word = ">=")]
    GreaterOrEqual,
    Regexp,
    Version,
    Semver,
    SetContains,
    SetContainsAll,
    SetContainsAny,
    IsSet,
    IsNotSet,
    DistinctHosts,
    DistinctProperty,
    Match,
    Beside,
    AwayFrom,
}
