//! Named series of figures, and their two forms on the wire.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use drover_model::Timestamp;
use drover_wire::Time;
use drover_wire::agent::{Metric, Metrics};

pub type Labels<'a> = [(&'static str, &'a str)];

/// The gauges of one scrape. Every series has the agent's name as its `host`.
pub struct Gauges {
    host: String,
    gauges: BTreeMap<&'static str, Gauge>,
}

/// One metric: a series for each set of labels.
pub struct Gauge {
    help: &'static str,
    series: BTreeMap<Vec<(&'static str, String)>, f64>,
}

impl Gauge {
    /// Figures with the same labels add up, so no series is ever given twice.
    pub fn add(&mut self, labels: &Labels<'_>, value: impl Into<f64>) {
        let labels = labels.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        *self.series.entry(labels).or_default() += value.into();
    }
}

impl Gauges {
    pub fn new(host: &str) -> Self {
        Self { host: host.to_owned(), gauges: BTreeMap::new() }
    }

    /// `name` has dots between its parts, which Prometheus sees as underscores.
    pub fn gauge(&mut self, name: &'static str, help: &'static str) -> &mut Gauge {
        self.gauges.entry(name).or_insert(Gauge { help, series: BTreeMap::new() })
    }

    /// Drops each series that has a `namespace` label which fails `is_visible`.
    pub fn retain_namespaces(&mut self, is_visible: impl Fn(&str) -> bool) {
        for gauge in self.gauges.values_mut() {
            gauge
                .series
                .retain(|labels, _| labels.iter().all(|(name, value)| *name != "namespace" || is_visible(value)));
        }
    }

    /// Nomad's JSON form.
    pub fn into_wire(self, now: Timestamp) -> Metrics {
        let mut gauges = Vec::new();
        for (name, gauge) in self.gauges {
            for (labels, value) in gauge.series {
                let labels = labels.into_iter().chain([("host", self.host.clone())]);
                gauges.push(Metric {
                    name: name.into(),
                    value,
                    labels: labels.map(|(name, value)| (name.into(), value)).collect(),
                });
            }
        }
        Metrics { timestamp: Time(now), gauges, points: Vec::new(), counters: Vec::new(), samples: Vec::new() }
    }
}

/// Prometheus's text format.
impl fmt::Display for Gauges {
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
        let mut gauges = Gauges::new("oak");
        for value in [1, 2] {
            gauges.gauge("a.b", "Help.").add(&[("job", "x\"} 9\n\\")], value);
        }
        let expected = "# HELP a_b Help.\n# TYPE a_b gauge\na_b{host=\"oak\",job=\"x\\\"} 9\\n\\\\\"} 3\n";
        assert_eq!(gauges.to_string(), expected);
    }
}
