//! Schedules against the calendar, dispatches against their rules, and the history of launches.

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::job::{Parameterized, PayloadRule, Periodic};

fn moment(text: &str) -> Timestamp {
    Timestamp::from_seconds(text.parse::<jiff::Timestamp>().unwrap().as_second())
}

fn schedule(crons: &[&str], zone: &str) -> PeriodicSchedule {
    let crons = crons.iter().map(|&cron| cron.into()).collect();
    PeriodicSchedule::of(&Periodic { crons, time_zone: zone.into(), ..Periodic::default() }).unwrap()
}

/// The first launches after `from`, in UTC and without their year.
fn launches<const N: usize>(schedule: &PeriodicSchedule, from: &str) -> [String; N] {
    let mut at = moment(from);
    std::array::from_fn(|_| {
        at = schedule.next_after(at).unwrap();
        at.to_string()[5..19].to_owned()
    })
}

#[test]
fn each_form_of_expression_means_what_it_does_in_nomad() {
    // 2027 begins on a Friday.
    for (cron, expected) in [
        ("30 4 * * *", ["01-01T04:30:00", "01-02T04:30:00"]),
        ("*/15 * * * * *", ["01-01T00:15:00", "01-01T00:30:00"]),
        ("0/20 * * * * * *", ["01-01T00:00:20", "01-01T00:00:40"]),
        ("0 9-17/8 * * *", ["01-01T09:00:00", "01-01T17:00:00"]),
        (" @Weekly\r\n", ["01-03T00:00:00", "01-10T00:00:00"]),
        ("0 0 * * 7", ["01-03T00:00:00", "01-10T00:00:00"]),
        ("0 0 ? * Sat-Sun", ["01-02T00:00:00", "01-03T00:00:00"]),
        ("0 0 * * 1/2", ["01-04T00:00:00", "01-06T00:00:00"]),
        ("0 0 * * 7/3", ["01-02T00:00:00", "01-03T00:00:00"]),
        ("0 0 * * 7-2", ["01-03T00:00:00", "01-04T00:00:00"]),
        ("0 0 5 * monday", ["01-04T00:00:00", "01-05T00:00:00"]),
        ("0 0 L FEB,apr *", ["02-28T00:00:00", "04-30T00:00:00"]),
        ("0 0 LW * *", ["01-29T00:00:00", "02-26T00:00:00"]),
        ("0 0 1W 5,8 *", ["05-03T00:00:00", "08-02T00:00:00"]),
        ("0 0 16W * *", ["01-15T00:00:00", "02-16T00:00:00"]),
        ("0 0 * * 5L", ["01-29T00:00:00", "02-26T00:00:00"]),
        ("0 0 * * 5#2", ["01-08T00:00:00", "02-12T00:00:00"]),
    ] {
        assert_eq!(launches(&schedule(&[cron], "UTC"), "2027-01-01T00:00:00Z"), expected, "{cron}");
    }
    let next = |cron| schedule(&[cron], "UTC").next_after(moment("2027-01-01T00:00:00Z"));
    assert_eq!(next("0 3 29 2 *"), Some(moment("2028-02-29T03:00:00Z")));
    assert_eq!(next("0 0 1 1 * 2020"), None);
}

#[test]
fn a_wrong_expression_is_refused_with_the_reason() {
    for (cron, expected) in [
        ("15 2 30 2 *", "no date matches it"),
        ("0 0 29 2 * 2027", "no date matches it"),
        ("* * * *", "it has 4 fields, and needs 5, 6 with a year last, or 7 with a second first"),
        ("60 * * * *", "\"60\" is not a valid minute, which goes from 0 to 59"),
        ("0 0 3 * * 1", "\"1\" is not a valid year, which goes from 1970 to 2099"),
        ("0 1,,2 * * *", "\"\" is not a valid hour, which goes from 0 to 23"),
        ("0 22-2 * * *", "the range \"22-2\" runs backwards"),
        ("*/0 * * * *", "the step in \"*/0\" must be from 1 to 59"),
        ("*/90 * * * *", "the step in \"*/90\" must be from 1 to 59"),
    ] {
        assert_eq!(cron.parse::<Cron>().unwrap_err().to_string(), expected);
    }
    assert_eq!("@reboot".parse::<Cron>(), Err(BadCron::Shorthand));
}

/// Oslo's clocks jump from 02:00 to 03:00 at 01:00 UTC on 28 March, and go back at 01:00 UTC on 31 October.
#[test]
fn a_time_of_day_comes_once_however_the_clocks_change() {
    let oslo = schedule(&["15,45 2 * * *"], "Europe/Oslo");
    assert_eq!(launches(&oslo, "2027-03-27T01:30:00Z"), ["03-27T01:45:00", "03-28T01:00:00", "03-29T00:15:00"]);
    assert_eq!(launches(&oslo, "2027-10-31T00:00:00Z"), ["10-31T00:15:00", "10-31T00:45:00", "11-01T01:15:00"]);
    assert_eq!(launches(&oslo, "2027-10-31T01:05:00Z"), ["11-01T01:15:00"]);
}

#[test]
fn a_schedule_for_every_hour_keeps_its_interval_when_the_clocks_change() {
    let oslo = schedule(&["0,30 * * * *"], "Europe/Oslo");
    assert_eq!(launches(&oslo, "2027-03-28T00:00:00Z"), ["03-28T00:30:00", "03-28T01:00:00", "03-28T01:30:00"]);
    assert_eq!(launches(&oslo, "2027-10-31T00:00:00Z"), ["10-31T00:30:00", "10-31T01:00:00", "10-31T01:30:00"]);
}

#[test]
fn a_moment_that_two_expressions_name_is_one_launch() {
    let both = schedule(&["*/20 * * * *", "*/30 * * * *"], "UTC");
    assert_eq!(launches(&both, "2027-01-01T00:35:00Z"), ["01-01T00:40:00", "01-01T01:00:00", "01-01T01:20:00"]);
}

#[test]
fn a_long_outage_is_not_counted_to_its_end() {
    let seen = moment("2027-01-01T00:00:00Z");
    let now = moment("2037-01-01T00:00:00Z");
    let first = moment("2027-01-01T00:00:01Z");
    let last = moment("2036-12-31T23:59:59Z");
    let missed = Some(Missed { first, last, count: Missed::COUNTED_MAX });
    assert_eq!(schedule(&["* * * * * * *"], "UTC").due(seen, now), Some(Due { latest: now, missed }));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn what_is_due_is_what_stepping_through_the_schedule_finds(
        cron in prop::sample::select(vec!["*/25 * * * *", "15 2 * * *", "*/10 1-3 * * *", "30 0 * * sun"]),
        zone in prop::sample::select(vec!["Europe/Oslo", "America/Santiago", "Australia/Lord_Howe"]),
        from in prop::sample::select(vec!["2027-03-26", "2027-04-02", "2027-09-03", "2027-10-01", "2027-10-29"]),
        late in 0..200_000_u64,
        outage in 0..400_000_000_u64,
    ) {
        let schedule = schedule(&[cron], zone);
        let seen = moment(&format!("{from}T00:00:00Z")) + std::time::Duration::from_secs(late);
        let now = seen + std::time::Duration::from_millis(outage);
        let steps = std::iter::successors(schedule.next_after(seen), |&at| schedule.next_after(at));
        let all: Vec<_> = steps.take_while(|&at| at <= now).collect();
        prop_assert!(all.is_sorted_by(|earlier, later| earlier < later));
        let expected = all.split_last().map(|(&latest, missed)| Due {
            latest,
            missed: missed.last().map(|&last| Missed { first: missed[0], last, count: missed.len() as u32 }),
        });
        prop_assert_eq!(schedule.due(seen, now), expected);
    }

    #[test]
    fn no_text_makes_the_reader_panic(text in "([-0-9*/,?#lw@é]{0,6} ){4,7}") {
        if let Ok(cron) = text.parse::<Cron>() {
            prop_assert!(cron.next_after(jiff::civil::date(1969, 12, 31).at(23, 59, 59, 0)).is_some());
        }
    }
}

fn dispatch(payload: &[u8], meta: &[(&str, &str)]) -> Dispatch {
    let meta = meta.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    Dispatch { payload: payload.to_vec().into(), meta, ..Dispatch::default() }
}

#[test]
fn a_dispatch_must_bring_what_its_job_asks_for_and_no_more() {
    let rules = Parameterized {
        payload: PayloadRule::Required,
        meta_required: vec!["to".into()],
        meta_optional: vec!["tone".into()],
        max_concurrent: None,
    };
    let good = dispatch(&[0; PAYLOAD_BYTES_MAX], &[("to", "")]);
    assert_eq!(good.check(&rules), Ok(()));
    for (wrong, expected) in [
        (dispatch(b"", &[("to", "a")]), "it needs a payload"),
        (dispatch(b"x", &[("tone", "a")]), r#"it needs the meta "to""#),
        (dispatch(b"x", &[("cc", "a")]), r#"it does not take the meta "cc"; it takes "to", "tone""#),
        (dispatch(&[0; PAYLOAD_BYTES_MAX + 1], &[]), "the payload is over the limit of 16384 bytes"),
        (Dispatch { priority: Some(101), ..good.clone() }, "the priority must be from 1 to 100"),
    ] {
        assert_eq!(wrong.check(&rules).unwrap_err().to_string(), expected);
    }
    assert_eq!(Dispatch { id_prefix: Some("a/b".into()), ..good }.check(&rules), Err(BadDispatch::Prefix));
}

#[test]
fn the_meta_of_a_dispatch_stays_text() {
    let parent = Job::from_json(&json!({"ID": "mail", "Meta": {"to": "nobody", "from": "${node.class}"}})).unwrap();
    let job = dispatch(b"", &[("to", "${secret.a.b}")]).job(&parent, Timestamp::from_seconds(7), 0xab);
    assert_eq!(job.id, "mail/dispatch-7-000000ab");
    assert_eq!([&job.meta["to"], &job.meta["from"]], ["$${secret.a.b}", "${node.class}"]);
}

#[test]
fn skips_for_one_cause_are_one_entry_and_never_push_out_the_latest_run() {
    let skip = |second, cause| {
        let at = Timestamp::from_seconds(second);
        Launch::Skipped(Skipped { first: at, last: at, count: 1, cause })
    };
    let run = Run {
        id: "a".into(),
        at: Timestamp(0),
        cause: LaunchCause::Scheduled,
        started: None,
        ended: None,
        outcome: None,
    };
    let mut launches = Launches::default();
    launches.add(Launch::Run(run.clone()));
    for second in 1..=3 {
        launches.add(skip(second, SkipCause::Overlap("a".into())));
    }
    let note = "3 launches since 1970-01-01T00:00:01Z: a had not ended, and `prohibit_overlap` is set";
    assert_eq!(launches.recent.iter().map(Launch::note).collect::<Vec<_>>(), [note, "scheduled"]);

    for second in 4..50 {
        launches.add(skip(second, if second % 2 == 0 { SkipCause::Outage } else { SkipCause::Overlap("a".into()) }));
    }
    assert_eq!((launches.recent.len(), launches.latest_run()), (20, Some(&run)));
}
