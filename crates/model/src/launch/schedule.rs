//! The moments at which a periodic job is due, whatever the clocks of its time zone do.

use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{SignedDuration, Timestamp as Moment};
use serde::{Deserialize, Serialize};

use super::{BadCron, Cron};
use crate::Timestamp;
use crate::job::Periodic;

const SECOND: SignedDuration = SignedDuration::from_secs(1);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BadPeriodicSchedule {
    #[error("there is no time zone {0:?}")]
    Zone(String),
    #[error(transparent)]
    Cron(#[from] BadCron),
}

#[derive(Debug, Clone)]
pub struct PeriodicSchedule {
    crons: Vec<Cron>,
    zone: TimeZone,
}

/// The launches that have fallen due. Only the latest of them happens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Due {
    pub latest: Timestamp,
    pub missed: Option<Missed>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Missed {
    pub first: Timestamp,
    pub last: Timestamp,
    /// Counting stops at [`Missed::COUNTED_MAX`].
    pub count: u32,
}

impl Missed {
    pub const COUNTED_MAX: u32 = 1000;
}

/// The zone of this name, by the machine's rules for it or else by those that are built in.
pub fn zone(name: &str) -> Result<TimeZone, BadPeriodicSchedule> {
    match name {
        "" | "UTC" => Ok(TimeZone::UTC),
        _ => TimeZone::get(name)
            .ok()
            .filter(|zone| !zone.is_unknown())
            .ok_or_else(|| BadPeriodicSchedule::Zone(name.into())),
    }
}

impl Periodic {
    pub fn expressions(&self) -> impl Iterator<Item = &String> {
        self.cron.iter().chain(&self.crons)
    }
}

impl PeriodicSchedule {
    pub fn of(periodic: &Periodic) -> Result<Self, BadPeriodicSchedule> {
        let crons = periodic.expressions().map(|text| text.parse()).collect::<Result<_, _>>()?;
        Ok(Self { crons, zone: zone(&periodic.time_zone)? })
    }

    /// The first launch after `moment`, if there is one.
    pub fn next_after(&self, moment: Timestamp) -> Option<Timestamp> {
        let moment = Moment::from_second(moment.seconds()).ok()?;
        let next = |cron: &Cron| match cron.is_for_every_hour() {
            true => self.by_elapsed_time(cron, moment),
            false => self.by_wall_clock(cron, moment),
        };
        self.crons.iter().filter_map(next).min().map(|next| Timestamp::from_seconds(next.as_second()))
    }

    /// The launches after `seen`, up to and including `now`.
    pub fn due(&self, seen: Timestamp, now: Timestamp) -> Option<Due> {
        let first = self.next_after(seen).filter(|&first| first <= now)?;
        let latest = self.latest(first, now);
        let missed = (first < latest).then(|| {
            let all = std::iter::successors(Some(first), |&launch| self.next_after(launch));
            let count = all.take_while(|&launch| launch < latest).take(Missed::COUNTED_MAX as usize).count() as u32;
            Missed { first, last: self.latest(first, Timestamp::from_seconds(latest.seconds() - 1)), count }
        });
        Some(Due { latest, missed })
    }

    /// The last launch up to `limit`, given one that is `known`. Halving the gap makes any outage as quick as another.
    fn latest(&self, mut known: Timestamp, mut limit: Timestamp) -> Timestamp {
        while known.seconds() < limit.seconds() {
            let middle = Timestamp::from_seconds(known.seconds().midpoint(limit.seconds()));
            match self.next_after(middle).filter(|&next| next <= limit) {
                Some(next) => known = next,
                None => limit = middle,
            }
        }
        known
    }

    /// Each time that it names comes once: the first time if the clocks repeat it, and at the jump if they skip it.
    fn by_wall_clock(&self, cron: &Cron, moment: Moment) -> Option<Moment> {
        let times = std::iter::successors(Some(self.zone.to_datetime(moment)), |&time| cron.next_after(time));
        times.skip(1).filter_map(|time| self.first_reaches(time)).find(|&launch| launch > moment)
    }

    fn first_reaches(&self, time: DateTime) -> Option<Moment> {
        match self.zone.to_ambiguous_timestamp(time).offset() {
            AmbiguousOffset::Unambiguous { offset } | AmbiguousOffset::Fold { before: offset, .. } => {
                offset.to_timestamp(time).ok()
            }
            AmbiguousOffset::Gap { after, .. } => self.next_change(after.to_timestamp(time).ok()?),
        }
    }

    /// A schedule for every hour is a rhythm and not a time of day, and keeps its beat while the clocks change.
    fn by_elapsed_time(&self, cron: &Cron, mut moment: Moment) -> Option<Moment> {
        loop {
            let from = moment.checked_add(SECOND).ok()?;
            let offset = self.zone.to_offset(from);
            let launch = offset.to_timestamp(cron.next_after(offset.to_datetime(moment))?).ok()?;
            match self.next_change(from).filter(|&change| change <= launch) {
                Some(change) => moment = change.checked_sub(SECOND).ok()?,
                None => return Some(launch),
            }
        }
    }

    fn next_change(&self, moment: Moment) -> Option<Moment> {
        self.zone.following(moment).next().map(|change| change.timestamp())
    }
}
