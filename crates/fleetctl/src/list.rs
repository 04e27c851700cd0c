//! fleetctl's three lists, with its columns and its tabs.

use anyhow::{Context as _, Result};
use clap::Args;
use drover_client::Client;
use drover_command::{Context, DONE, Outcome};
use drover_terminal::or_empty;
use drover_wire::fleet::{Machine, SystemdState, Unit, UnitStateQuery};

use crate::units::{Addresses, description, is_global, machine_label, options};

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
            ("machine", &|machine| machine_label(&machine.id, self.full)),
            ("ip", &|machine| machine.primary_ip.clone()),
            ("metadata", &|machine| pairs(machine).join(",")),
        ];
        self.print(cx, &client.fleet().machines()?, &columns, 3)
    }

    pub(crate) fn units(self, cx: &Context, client: &Client) -> Outcome {
        let addresses = Addresses::read(client);
        let columns: [Column<'_, SystemdState>; 6] = [
            ("unit", &|state| state.name.clone()),
            ("machine", &|state| addresses.label(&state.machine_id, self.full)),
            ("active", &|state| state.systemd_active_state.clone()),
            ("sub", &|state| state.systemd_sub_state.clone()),
            ("load", &|state| state.systemd_load_state.clone()),
            ("hash", &|state| self.hash(&state.hash)),
        ];
        self.print(cx, &client.fleet().states(&UnitStateQuery::default())?, &columns, 4)
    }

    pub(crate) fn unit_files(self, cx: &Context, client: &Client) -> Outcome {
        let addresses = Addresses::read(client);
        let target = |unit: &Unit| match &unit.machine_id {
            _ if is_global(unit) => "global".to_owned(),
            machine => machine.iter().map(|id| addresses.label(id, self.full)).collect(),
        };
        let columns: [Column<'_, Unit>; 8] = [
            ("unit", &|unit| unit.name.clone()),
            ("hash", &|unit| self.hash(&drover_unit::hash(&options(unit)))),
            ("dstate", &|unit| unit.desired_state.to_string()),
            ("state", &|unit| or_empty(unit.current_state)),
            ("target", &target),
            ("tmachine", &target),
            ("desc", &|unit| or_empty(description(unit))),
            ("global", &|unit| is_global(unit).to_string()),
        ];
        self.print(cx, &client.fleet().units()?, &columns, 5)
    }

    fn hash(&self, hash: &str) -> String {
        if self.full { hash.into() } else { format!("{hash:.7}") }
    }

    /// Unless `--fields` says otherwise, the first `default_count` columns are shown.
    fn print<T>(&self, cx: &Context, items: &[T], columns: &[Column<'_, T>], default_count: usize) -> Outcome {
        let named = |field: &String| {
            let names = || columns.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
            let column = columns.iter().find(|(name, _)| name.eq_ignore_ascii_case(field.trim()));
            column.with_context(|| format!("there is no field {field:?}, only {}", names()))
        };
        let chosen: Vec<_> = if self.fields.is_empty() {
            columns[..default_count].iter().collect()
        } else {
            self.fields.iter().map(named).collect::<Result<_, _>>()?
        };
        let legend = (!self.no_legend).then(|| chosen.iter().map(|(name, _)| name.to_uppercase()).collect());
        let cell = |text: String| if text.is_empty() { "-".into() } else { text.replace(['\t', '\n'], " ") };
        let rows = items.iter().map(|item| chosen.iter().map(|(_, show)| cell(show(item))).collect());
        cx.out.lines(tabbed(&legend.into_iter().chain(rows).collect::<Vec<_>>()))?;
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
