//! `drover monitor` and `drover operator metrics`: what one agent tells of itself.

use clap::Args;

use super::alloc::unframed;
use super::output::Format;
use super::{Context, DONE, Outcome, find};

#[derive(Args)]
pub struct Monitor {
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
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let node = self.node_id.map(|typed| find::node(&client, &typed)).transpose()?.map(|node| node.id);
        let request = client.get("/v1/agent/monitor").query("log_level", self.log_level).flag("log_json", self.json);
        let request = request.flag("log_include_location", self.log_include_location);
        cx.out.copy(unframed(request.maybe("node_id", node).maybe("server_id", self.server_id).stream()?))?;
        DONE
    }
}

#[derive(Args)]
pub struct Metrics {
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
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let request = client.get("/v1/metrics");
        match self.form {
            Some(form) => cx.out.copy(request.query("format", form).stream()?)?,
            None if self.pretty || self.output.is_set() => self.output.print(cx, &request.value()?)?,
            None => cx.out.line(request.value()?)?,
        }
        DONE
    }
}
