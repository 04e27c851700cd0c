//! Cron expressions as Nomad reads them, and the next time on a wall clock that each matches.

use std::ops::RangeInclusive;
use std::str::FromStr;

use jiff::ToSpan;
use jiff::civil::{Date, DateTime, Time};

const SHORTHANDS: [(&str, &str); 7] = [
    ("@hourly", "0 * * * *"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@weekly", "0 0 * * 0"),
    ("@monthly", "0 0 1 * *"),
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
];

/// One field of an expression. `names` stand for the numbers from the start of `values` on.
struct Field {
    what: &'static str,
    values: RangeInclusive<i16>,
    names: &'static str,
}

const SECOND: Field = Field { what: "second", values: 0..=59, names: "" };
const MINUTE: Field = Field { what: "minute", values: 0..=59, names: "" };
const HOUR: Field = Field { what: "hour", values: 0..=23, names: "" };
const DAY: Field = Field { what: "day of the month", values: 1..=31, names: "" };
const MONTH: Field = Field {
    what: "month",
    values: 1..=12,
    names: "january february march april may june july august september october november december",
};
/// Sunday is both 0 and 7.
const WEEKDAY: Field =
    Field { what: "day of the week", values: 0..=7, names: "sunday monday tuesday wednesday thursday friday saturday" };
const WEEK: Field = Field { what: "week of the month", values: 1..=5, names: "" };
const YEAR: Field = Field { what: "year", values: 1970..=2099, names: "" };

/// Why a cron expression cannot be parsed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BadCron {
    #[error("it has {0} fields, and needs 5, 6 with a year last, or 7 with a second first")]
    FieldCount(usize),
    #[error("the shorthands are {}", SHORTHANDS.map(|(name, _)| name).join(", "))]
    Shorthand,
    #[error("{text:?} is not a valid {what}, which goes from {} to {}", .values.start(), .values.end())]
    Value { text: String, what: &'static str, values: RangeInclusive<i16> },
    #[error("the range {0:?} runs backwards")]
    Backwards(String),
    #[error("the step in {text:?} must be from 1 to {most}")]
    Step { text: String, most: i16 },
    #[error("no date matches it")]
    Never,
}

/// A parsed cron expression. Each list is sorted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cron {
    seconds: Vec<i16>,
    minutes: Vec<i16>,
    hours: Vec<i16>,
    /// A date must match one of these, from either the day-of-month or the day-of-week field. If empty, every date
    /// does.
    days: Vec<Day>,
    months: Vec<i16>,
    years: Vec<i16>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Day {
    OfMonth(i16),
    /// `L`.
    Last,
    /// `15W`: the weekday (Monday to Friday) nearest to the 15th in the same month. `LW` has no number.
    Working(Option<i16>),
    OfWeek(i16),
    /// `5L`: the month's last Friday.
    LastOfWeek(i16),
    /// `5#2`: its second Friday.
    NthOfWeek(i16, i16),
}

impl Field {
    fn value(&self, text: &str) -> Result<i16, BadCron> {
        let mut names = self.names.split_whitespace().zip(self.values.clone());
        let named = names.find(|(name, _)| *name == text || name[..3] == *text).map(|(_, value)| value);
        named.or(text.parse().ok()).filter(|value| self.values.contains(value)).ok_or_else(|| BadCron::Value {
            text: text.into(),
            what: self.what,
            values: self.values.clone(),
        })
    }

    /// The values of one item of a list: `*`, `5`, `5-9`, or any of them with a `/step`.
    fn item(&self, text: &str) -> Result<impl Iterator<Item = i16> + use<>, BadCron> {
        let (span, step) = text.split_once('/').map_or((text, None), |(span, step)| (span, Some(step)));
        let least = *self.values.start();
        let most = *self.values.end();
        let ends = match span.split_once('-') {
            _ if is_any(span) => (least, None),
            Some((first, last)) => (self.value(first)?, Some(self.value(last)?)),
            None if step.is_some() => (self.value(span)?, None),
            None => self.value(span).map(|only| (only, Some(only)))?,
        };
        let (first, last) = match ends {
            // Sunday may be 0 or 7 at either end of a range, and an open range stops at Saturday.
            (first, last) if self.what == WEEKDAY.what => match (first, last) {
                (_, None) => (first % 7, 6),
                (7, Some(last)) => (0, last % 7),
                (1.., Some(0)) => (first, 7),
                (_, Some(last)) => (first, last),
            },
            (first, last) => (first, last.unwrap_or(most)),
        };
        if first > last {
            return Err(BadCron::Backwards(text.into()));
        }
        let step = step.map_or(Some(1), |step| step.parse::<u16>().ok());
        let step = step.filter(|&step| (1..=most.unsigned_abs()).contains(&step));
        Ok((first..=last).step_by(step.ok_or_else(|| BadCron::Step { text: text.into(), most })?.into()))
    }

    fn list(&self, text: &str) -> Result<Vec<i16>, BadCron> {
        let mut values = std::collections::BTreeSet::new();
        for item in text.split(',') {
            values.extend(self.item(item)?);
        }
        Ok(values.into_iter().collect())
    }
}

fn is_any(text: &str) -> bool {
    text == "*" || text == "?"
}

fn days(of_month: &str, of_week: &str) -> Result<Vec<Day>, BadCron> {
    let mut days = Vec::new();
    for item in of_month.split(',').filter(|_| !is_any(of_month)) {
        match (item, item.strip_suffix('w')) {
            ("l", _) => days.push(Day::Last),
            ("lw", _) => days.push(Day::Working(None)),
            (_, Some(day)) => days.push(Day::Working(Some(DAY.value(day)?))),
            _ => days.extend(DAY.item(item)?.map(Day::OfMonth)),
        }
    }
    for item in of_week.split(',').filter(|_| !is_any(of_week)) {
        match (item.split_once('#'), item.strip_suffix('l')) {
            (Some((day, week)), _) => days.push(Day::NthOfWeek(WEEKDAY.value(day)?, WEEK.value(week)?)),
            (_, Some(day)) => days.push(Day::LastOfWeek(WEEKDAY.value(day)?)),
            _ => days.extend(WEEKDAY.item(item)?.map(Day::OfWeek)),
        }
    }
    Ok(days)
}

impl Day {
    fn matches(self, date: Date) -> bool {
        let day = i16::from(date.day());
        let last = i16::from(date.days_in_month());
        let weekday = i16::from(date.weekday().to_sunday_zero_offset());
        match self {
            Self::OfMonth(wanted) => day == wanted,
            Self::Last => day == last,
            Self::Working(near) => {
                let near = near.unwrap_or(last);
                let shift = match (weekday + near - day).rem_euclid(7) {
                    6 if near == 1 => 2,
                    6 => -1,
                    0 if near == last => -2,
                    0 => 1,
                    _ => 0,
                };
                near <= last && day == near + shift
            }
            Self::OfWeek(wanted) => weekday == wanted % 7,
            Self::LastOfWeek(wanted) => weekday == wanted % 7 && day + 7 > last,
            Self::NthOfWeek(wanted, week) => weekday == wanted % 7 && (day + 6) / 7 == week,
        }
    }
}

impl FromStr for Cron {
    type Err = BadCron;

    fn from_str(text: &str) -> Result<Self, BadCron> {
        let text = text.trim().to_ascii_lowercase();
        let text = match SHORTHANDS.iter().find(|(name, _)| *name == text) {
            Some((_, meaning)) => *meaning,
            None if text.starts_with('@') => return Err(BadCron::Shorthand),
            None => &text,
        };
        let [second, minute, hour, day, month, weekday, year] = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [minute, hour, day, month, weekday] => ["0", minute, hour, day, month, weekday, "*"],
            [minute, hour, day, month, weekday, year] => ["0", minute, hour, day, month, weekday, year],
            ref all => all.try_into().map_err(|_| BadCron::FieldCount(all.len()))?,
        };
        let cron = Self {
            seconds: SECOND.list(second)?,
            minutes: MINUTE.list(minute)?,
            hours: HOUR.list(hour)?,
            days: days(day, weekday)?,
            months: MONTH.list(month)?,
            years: YEAR.list(year)?,
        };
        if cron.dates_from(Date::MIN).next().is_some() { Ok(cron) } else { Err(BadCron::Never) }
    }
}

/// The values of `sorted` that are `least` or more.
fn at_least(sorted: &[i16], least: impl Into<i16>) -> impl Iterator<Item = i16> {
    let least = least.into();
    sorted[sorted.partition_point(|&value| value < least)..].iter().copied()
}

impl Cron {
    /// The first matching time after `moment`.
    pub(super) fn next_after(&self, moment: DateTime) -> Option<DateTime> {
        let from = moment.checked_add(1.second()).ok()?;
        self.dates_from(from.date()).find_map(|date| {
            let earliest = if date == from.date() { from.time() } else { Time::midnight() };
            Some(date.to_datetime(self.time_from(earliest)?))
        })
    }

    pub(super) fn is_for_every_hour(&self) -> bool {
        self.hours.len() == HOUR.values.len()
    }

    fn dates_from(&self, first: Date) -> impl Iterator<Item = Date> {
        let months = at_least(&self.years, first.year())
            .flat_map(|year| self.months.iter().filter_map(move |&month| Date::new(year, month as i8, 1).ok()));
        let months = months.filter(move |month| month.last_of_month() >= first);
        let dates = months.flat_map(move |month| {
            let days = month.max(first).day()..=month.days_in_month();
            days.filter_map(move |day| Date::new(month.year(), month.month(), day).ok())
        });
        dates.filter(|&date| self.days.is_empty() || self.days.iter().any(|day| day.matches(date)))
    }

    fn time_from(&self, first: Time) -> Option<Time> {
        at_least(&self.hours, first.hour()).find_map(|hour| {
            let same_hour = hour == i16::from(first.hour());
            at_least(&self.minutes, if same_hour { first.minute() } else { 0 }).find_map(|minute| {
                let same_minute = same_hour && minute == i16::from(first.minute());
                let second = at_least(&self.seconds, if same_minute { first.second() } else { 0 }).next()?;
                Time::new(hour as i8, minute as i8, second as i8, 0).ok()
            })
        })
    }
}
