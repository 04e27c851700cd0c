//! Named series of figures, and their two forms on the wire.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use drover_model::Timestamp;
use serde::Serialize;

use crate::caller::Scope;
use crate::views::Time;

pub(super) type Labels<'a> = [(&'static str, &'a str)];

/// Every series has the agent's name as its `host`.
pub(super) struct Sheet {
    host: String,
    gauges: BTreeMap<&'static str, Gauge>,
}

pub(super) struct Gauge {
    help: &'static str,
    series: BTreeMap<Vec<(&'static str, String)>, f64>,
}

impl Gauge {
    /// Figures with the same labels add up, so no series is ever given twice.
    pub(super) fn add(&mut self, labels: &Labels<'_>, value: impl Into<f64>) {
        let labels = labels.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        *self.series.entry(labels).or_default() += value.into();
    }
}

impl Sheet {
    pub(super) fn new(host: &str) -> Self {
        Self { host: host.to_owned(), gauges: BTreeMap::new() }
    }

    /// `name` has dots between its parts, which Prometheus sees as underscores.
    pub(super) fn gauge(&mut self, name: &'static str, help: &'static str) -> &mut Gauge {
        self.gauges.entry(name).or_insert(Gauge { help, series: BTreeMap::new() })
    }

    /// Drops each series whose `namespace` is outside `scope`.
    pub(super) fn keep_to(&mut self, scope: &Scope) {
        for gauge in self.gauges.values_mut() {
            gauge.series.retain(|labels, _| labels.iter().all(|(name, it)| *name != "namespace" || scope.covers(it)));
        }
    }

    pub(super) fn as_nomads(&self, now: Timestamp) -> Summary<'_> {
        let gauges = self.gauges.iter().flat_map(|(&name, gauge)| {
            gauge.series.iter().map(move |(labels, &value)| {
                let labels = labels.iter().map(|(name, value)| (*name, value.as_str()));
                Point { name, value, labels: labels.chain([("host", self.host.as_str())]).collect() }
            })
        });
        Summary { timestamp: Time(now), gauges: gauges.collect(), points: vec![], counters: vec![], samples: vec![] }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Summary<'a> {
    timestamp: Time,
    gauges: Vec<Point<'a>>,
    points: Vec<Point<'a>>,
    counters: Vec<Point<'a>>,
    samples: Vec<Point<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Point<'a> {
    name: &'a str,
    value: f64,
    labels: BTreeMap<&'a str, &'a str>,
}

/// Prometheus's text format.
impl fmt::Display for Sheet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, Gauge { help, series }) in &self.gauges {
            let name = name.replace('.', "_");
            // Prometheus keeps that ending for counters, but one of Nomad's gauges has it.
            let kind = if name.ends_with("_total") { "untyped" } else { "gauge" };
            writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
            for (labels, value) in series {
                write!(f, "{name}{{host=\"{}\"", Escaped(&self.host))?;
                labels.iter().try_for_each(|(label, text)| write!(f, ",{label}=\"{}\"", Escaped(text)))?;
                writeln!(f, "}} {value}")?;
            }
        }
        Ok(())
    }
}

struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '\\' | '"' => write!(f, "\\{c}"),
            '\n' => f.write_str("\\n"),
            c => f.write_char(c),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_stays_text_and_equal_labels_make_one_series() {
        let mut sheet = Sheet::new("oak");
        [1, 2].into_iter().for_each(|value| sheet.gauge("a.b", "Help.").add(&[("job", "x\"} 9\n\\")], value));
        let expected = "# HELP a_b Help.\n# TYPE a_b gauge\na_b{host=\"oak\",job=\"x\\\"} 9\\n\\\\\"} 3\n";
        assert_eq!(sheet.to_string(), expected);
    }
}
