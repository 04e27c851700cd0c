//! `drover monitor` and `drover operator metrics`: what one agent reports of itself.

use clap::Args;
use drover_command::{Context, DONE, Format, Outcome, find};
use drover_wire::agent::MonitorQuery;

#[derive(Args)]
pub(crate) struct Monitor {
    /// The least important lines to show, whatever the agent's own log keeps
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: String,
    /// Name the source of each line
    #[arg(long)]
    log_include_location: bool,
    /// That of this node, and not of the agent being asked
    #[arg(long, value_name = "NODE")]
    node_id: Option<String>,
    /// That of the server with this name, or of the `leader`
    #[arg(long, value_name = "SERVER", conflicts_with = "node_id")]
    server_id: Option<String>,
    /// Print each line as JSON
    #[arg(long)]
    json: bool,
}

impl Monitor {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let query = MonitorQuery {
            log_level: Some(self.log_level),
            log_json: self.json,
            log_include_location: self.log_include_location,
            node_id: find::node_id(&client, self.node_id.as_deref())?.map(|id| id.to_string()),
            server_id: self.server_id,
            ..MonitorQuery::default()
        };
        cx.out.copy(client.agent().monitor(&query)?).and(DONE)
    }
}

#[derive(Args)]
pub(crate) struct Metrics {
    /// In place of JSON
    #[arg(long = "format", value_name = "FORMAT", value_parser = ["prometheus"], conflicts_with = "Format")]
    form: Option<String>,
    /// Indent the JSON
    #[arg(long)]
    pretty: bool,
    #[command(flatten)]
    output: Format,
}

impl Metrics {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        if self.form.is_some() {
            return cx.out.copy(client.agent().prometheus_metrics()?).and(DONE);
        }
        let metrics = client.agent().metrics().response()?.json()?;
        if self.pretty || self.output.is_set() {
            self.output.print(cx, &metrics).and(DONE)
        } else {
            cx.out.json_line(&metrics).and(DONE)
        }
    }
}
