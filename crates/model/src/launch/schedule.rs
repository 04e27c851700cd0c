//! When a periodic job is due, across the daylight saving changes of its time zone.

use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{SignedDuration, Timestamp as Moment};
use serde::{Deserialize, Serialize};

use super::{BadCron, Cron};
use crate::Timestamp;
use crate::job::Periodic;

const SECOND: SignedDuration = SignedDuration::from_secs(1);

/// Why a `periodic` block cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BadPeriodicSchedule {
    #[error("there is no time zone {0:?}")]
    Zone(String),
    #[error(transparent)]
    Cron(#[from] BadCron),
}

/// A parsed `periodic` block.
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

/// Launches that were due before the latest one, and are skipped.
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

/// The time zone of this name, from the machine's database or else from the one that is built in.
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
    /// The expressions of both `cron` and `crons`.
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
        let next = |cron: &Cron| {
            if cron.is_for_every_hour() { self.by_elapsed_time(cron, moment) } else { self.by_wall_clock(cron, moment) }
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

    /// The last launch up to `limit`, given an earlier one. A binary search, so that a long outage costs no more than a
    /// short one.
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

    /// Each local time fires once: at its first occurrence if the clocks repeat it, and at the jump if they skip it.
    fn by_wall_clock(&self, cron: &Cron, moment: Moment) -> Option<Moment> {
        let times = std::iter::successors(Some(self.zone.to_datetime(moment)), |&time| cron.next_after(time));
        times.skip(1).filter_map(|time| self.first_reaches(time)).find(|&launch| launch > moment)
    }

    /// When the zone's clocks first show `time` or a later one.
    fn first_reaches(&self, time: DateTime) -> Option<Moment> {
        match self.zone.to_ambiguous_timestamp(time).offset() {
            AmbiguousOffset::Unambiguous { offset } | AmbiguousOffset::Fold { before: offset, .. } => {
                offset.to_timestamp(time).ok()
            }
            AmbiguousOffset::Gap { after, .. } => self.next_change(after.to_timestamp(time).ok()?),
        }
    }

    /// An expression that matches every hour means an interval and not a time of day, so it keeps that interval while
    /// the clocks change.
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
