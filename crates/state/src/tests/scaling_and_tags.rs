//! Scaling and tags.

use drover_model::job::{Scaling, ScalingKind};
use drover_model::scaling::ScalingRequest;

use super::*;
use crate::{Retention, ScaleCommand, TagCommand};

fn scalable(command: &str, max: u32) -> Job {
    let mut job = job("service", command);
    job.groups[0].scaling = Some(Scaling { min: Some(1), max: Some(max), ..Scaling::default() });
    job
}

impl Fixture {
    fn scale(&mut self, group: &str, count: Option<u32>) -> Result<(), Rejection> {
        let request = ScalingRequest { count, ..ScalingRequest::default() };
        let command = ScaleCommand { job: key(), group: group.into(), request, expected: None, eval: self.next_eval() };
        self.try_apply(Command::ScaleJob(command)).map(drop)
    }

    fn tag(&mut self, version: u64, name: &str) -> Result<(), Rejection> {
        let command =
            TagCommand::Apply { job: key(), version: Some(version), name: name.into(), description: String::new() };
        self.try_apply(Command::TagVersion(command)).map(drop)
    }

    fn versions(&self) -> Vec<u64> {
        self.state.history(self.record()).map(|version| version.number).collect()
    }
}

#[test]
fn scaling_keeps_to_its_bounds_and_only_a_new_count_makes_a_version() {
    let mut fixture = Fixture::new("service");
    fixture.register(scalable("first", 3));
    assert_eq!(fixture.scale("g", Some(4)), Err(Rejection::OutOfScale { count: 4, min: 1, max: 3 }));
    assert_eq!(fixture.scale("h", Some(1)), Err(Rejection::NoSuchGroup { job: key(), group: "h".into() }));
    for count in [Some(3), Some(3), None] {
        fixture.scale("g", count).unwrap();
    }
    assert_eq!((fixture.versions(), fixture.record().job().groups[0].count), (vec![2, 1, 0], 3));
    let events =
        fixture.state.scaling_events(&key(), "g").iter().map(|event| (event.previous_count, event.request.count));
    assert_eq!(events.collect::<Vec<_>>(), [(3, None), (3, Some(3)), (2, Some(3))]);

    for _ in 0..30 {
        fixture.scale("g", None).unwrap();
    }
    assert_eq!(fixture.state.scaling_events(&key(), "g").len(), 20);
    fixture.stop_job(false);
    assert_eq!(fixture.scale("g", Some(1)), Err(Rejection::Stopped(key())));
    fixture.stop_job(true);
    assert_eq!((fixture.state.scaling_events(&key(), "g").len(), fixture.state.scalable(..).count()), (0, 0));
}

#[test]
fn a_policy_keeps_its_id_and_is_modified_only_with_its_block() {
    let mut fixture = Fixture::new("service");
    let mut policy_of = |job| {
        fixture.register(job);
        fixture.state.scalable(..).next().map(|scalable| scalable.policy)
    };
    let first = policy_of(scalable("first", 3)).unwrap();
    assert_eq!(policy_of(scalable("second", 3)), Some(first));
    let wider = policy_of(scalable("second", 9)).unwrap();
    assert!(wider.id == first.id && wider.modified > first.modified);
    let mut sized = job("service", "second");
    assert_eq!(policy_of(sized.clone()), None);
    sized.groups[0].tasks[0].scaling_policies.push(Scaling { kind: ScalingKind::VerticalMem, ..Scaling::default() });
    assert!(policy_of(sized).is_some_and(|policy| policy.id != first.id));
}

#[test]
fn a_tag_names_one_version_and_keeps_it_and_its_job() {
    let mut fixture = Fixture::new("service");
    fixture.tag(0, "good").unwrap();
    for release in 1..10 {
        _ = fixture.register(job("service", &release.to_string()));
    }
    assert_eq!(fixture.versions(), [9, 8, 7, 6, 5, 4, 0]);
    assert_eq!(fixture.tag(9, "good"), Err(Rejection::TagTaken { name: "good".into(), version: 0 }));
    assert_eq!(fixture.tag(2, "lost"), Err(Rejection::NoSuchVersion { job: key(), version: 2 }));

    let collect = |fixture: &mut Fixture| {
        while let Some(garbage) = fixture.state.garbage(fixture.now, &Retention::default()) {
            fixture.apply(Command::Collect(garbage));
        }
    };
    fixture.stop_job(false);
    collect(&mut fixture);
    assert_eq!(fixture.versions().last(), Some(&0));
    fixture.apply(Command::TagVersion(TagCommand::Unset { job: key(), name: "good".into() }));
    collect(&mut fixture);
    assert_eq!(fixture.state.job(&key()), None);
}
