//! fleetctl's three lists, with its columns and its tabs.

use anyhow::Context as _;
use clap::Args;

use super::api::{self, Addresses, Machine, State, Unit, short_id};
use crate::client::Client;
use crate::{Context, DONE, Outcome};

const TAB_WIDTH: usize = 8;

#[derive(Args)]
pub(crate) struct List {
    /// The columns, with commas between them
    #[arg(long, value_delimiter = ',')]
    fields: Vec<String>,
    /// Leave out the heading
    #[arg(long)]
    no_legend: bool,
    /// Do not shorten ids and hashes
    #[arg(long, short = 'l')]
    full: bool,
}

type Column<'a, T> = (&'a str, &'a dyn Fn(&T) -> String);

impl List {
    pub(crate) fn machines(self, cx: &Context, client: &Client) -> Outcome {
        let pairs = |machine: &Machine| {
            machine.metadata.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>()
        };
        let columns: [Column<'_, Machine>; 3] = [
            ("machine", &|machine| short_id(&machine.id, self.full)),
            ("ip", &|machine| machine.ip.clone()),
            ("metadata", &|machine| pairs(machine).join(",")),
        ];
        self.print(cx, &api::machines(client)?, &columns, 3)
    }

    pub(crate) fn units(self, cx: &Context, client: &Client) -> Outcome {
        let addresses = Addresses::read(client);
        let columns: [Column<'_, State>; 6] = [
            ("unit", &|state| state.name.clone()),
            ("machine", &|state| addresses.label(&state.machine, self.full)),
            ("active", &|state| state.systemd_active_state.clone()),
            ("sub", &|state| state.systemd_sub_state.clone()),
            ("load", &|state| state.systemd_load_state.clone()),
            ("hash", &|state| self.hash(&state.hash)),
        ];
        self.print(cx, &api::states(client, None)?, &columns, 4)
    }

    pub(crate) fn unit_files(self, cx: &Context, client: &Client) -> Outcome {
        let addresses = Addresses::read(client);
        let target = |unit: &Unit| match &unit.machine {
            _ if unit.is_global() => "global".to_owned(),
            machine => machine.iter().map(|id| addresses.label(id, self.full)).collect(),
        };
        let columns: [Column<'_, Unit>; 8] = [
            ("unit", &|unit| unit.name.clone()),
            ("hash", &|unit| self.hash(&drover_unit::hash(&unit.options()))),
            ("dstate", &|unit| unit.desired_state.to_string()),
            ("state", &|unit| unit.current_state.iter().map(ToString::to_string).collect()),
            ("target", &target),
            ("tmachine", &target),
            ("desc", &|unit| unit.description().unwrap_or_default()),
            ("global", &|unit| unit.is_global().to_string()),
        ];
        self.print(cx, &api::units(client)?, &columns, 5)
    }

    fn hash(&self, hash: &str) -> String {
        if self.full { hash.into() } else { format!("{hash:.7}") }
    }

    /// Unless `--fields` says otherwise, the first `usual` columns are shown.
    fn print<T>(&self, cx: &Context, items: &[T], columns: &[Column<'_, T>], usual: usize) -> Outcome {
        let named = |field: &String| {
            let names = || columns.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
            let column = columns.iter().find(|(name, _)| name.eq_ignore_ascii_case(field.trim()));
            column.with_context(|| format!("there is no field {field:?}, only {}", names()))
        };
        let chosen: Vec<_> = match self.fields.is_empty() {
            true => columns[..usual].iter().collect(),
            false => self.fields.iter().map(named).collect::<Result<_, _>>()?,
        };
        let legend = (!self.no_legend).then(|| chosen.iter().map(|(name, _)| name.to_uppercase()).collect());
        let cell = |text: String| if text.is_empty() { "-".into() } else { text.replace(['\t', '\n'], " ") };
        let rows = items.iter().map(|item| chosen.iter().map(|(_, show)| cell(show(item))).collect());
        tabbed(&legend.into_iter().chain(rows).collect::<Vec<_>>()).try_for_each(|line| cx.out.line(line))?;
        DONE
    }
}

fn tabbed(rows: &[Vec<String>]) -> impl Iterator<Item = String> {
    let stops = |cell: &String| cell.chars().count() / TAB_WIDTH;
    let widest = |column: usize| rows.iter().map(|row| stops(&row[column])).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(widest).collect();
    rows.iter().map(move |row| {
        let cells =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell}{}", "\t".repeat(width - stops(cell) + 1)));
        cells.collect::<String>().trim_end_matches('\t').to_owned()
    })
}
