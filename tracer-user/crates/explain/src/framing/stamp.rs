//! The ways that tools write a time before a message.

use jiff::civil::{Date, DateTime, date};
use jiff::tz::TimeZone;

pub const DAY: f64 = 86_400.0;
/// Syslog gives no year, so every date is put in this one. The year is a leap year, so every date exists.
const NEW_YEAR: Date = date(2000, 1, 1);
/// No node has been up for 30 years, so a larger number is a Unix time.
const UNIX_TIMES_FROM: f64 = 1e9;

/// How each month's name begins in the languages of Europe. English comes first.
/// Other languages write a number.
#[rustfmt::skip]
const MONTHS: [&str; 12] = [
    "jan ene gen sty led янв oca tammi", "feb fév fev lut úno фев şub helmi", "mar mär mrt bře мар maalis",
    "apr avr abr kwi dub апр nis huhti", "may mai mag mei maj kvě ма touko", "jun juin giu cze čen июн haz kesä",
    "jul juil lug lip čec июл tem heinä", "aug aoû ago sie srp авг ağu elo", "sep set wrz zář сен eyl syys",
    "oct okt ott out paź říj окт eki loka", "nov lis ноя kas", "dec dez déc dic des gru pro дек ara joulu",
];

/// When a line was printed, in seconds, by whichever clocks it shows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stamp {
    /// Since the boot.
    pub uptime: Option<f64>,
    /// Since New Year, in the line's own zone.
    pub wall: Option<f64>,
    /// The wall time as it was written.
    pub wall_text: Option<String>,
    /// The minute since New Year, which `dmesg -H` gives on the first line of each minute.
    pub minute: Option<f64>,
    /// The time since the line before, which `dmesg -H` gives on the other lines.
    pub delta: Option<f64>,
}

impl Stamp {
    pub fn at_uptime(seconds: f64) -> Self {
        Self {
            uptime: Some(seconds),
            ..Self::default()
        }
    }

    /// Whether the time can be known only from the lines before.
    pub fn is_relative(&self) -> bool {
        self.delta.or(self.minute).is_some()
    }

    /// Takes a `[...]` time, or printk's caller id, from the start of `text`.
    pub fn take_bracket<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        let text = text.strip_prefix('[')?;
        let end = text.bytes().take(64).position(|byte| byte == b']')?;
        // `dmesg -d` adds "<delta>".
        let inside = text[..end].split('<').next()?.trim();
        if let Some(seconds) = decimal(inside) {
            self.set_seconds(seconds, inside);
        } else if let Some(delta) = inside.strip_prefix('+').and_then(decimal) {
            self.delta = Some(delta);
        } else if !is_caller_id(inside) {
            self.set_date_or_minute(inside)?;
        }
        Some(&text[end + 1..])
    }

    fn set_date_or_minute(&mut self, text: &str) -> Option<()> {
        let after_date = self.take_date(text);
        if after_date.is_none() {
            self.minute = Some(minute(text)?);
            self.wall_text = Some(text.to_owned());
        }
        Some(())
    }

    /// Takes a date and time from the start of `text`: ISO 8601, Unix, or in words of any language.
    pub fn take_date<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        let (first, after) = word(text);
        if let Some(seconds) = decimal(first).filter(|seconds| *seconds >= UNIX_TIMES_FROM) {
            self.set_seconds(seconds, first);
            return Some(after);
        }
        let colon = text.bytes().take(48).position(|byte| byte == b':')?;
        let (day, time) = text.split_at_checked(colon.checked_sub(2)?)?;
        let (time, rest) = time_of_day(time)?;
        self.wall = Some(midnight(day)? + time);
        let rest = after_zone_and_year(rest);
        self.wall_text = Some(text[..text.len() - rest.len()].trim_end().to_owned());
        Some(rest)
    }

    /// Reads the first date that stands anywhere in `text`.
    pub fn find_date(&mut self, text: &str) {
        let starts = text
            .match_indices([' ', ',', ';', '"', '[', '=', '|'])
            .map(|(at, _)| at + 1);
        for start in [0].into_iter().chain(starts) {
            let after_date = self.take_date(&text[start..]);
            if after_date.is_some() {
                return;
            }
        }
    }

    /// Sets the wall time from a day of the year and a text that starts with the time of day.
    pub fn set_day_and_time(&mut self, month: i8, day: i8, text: &str) {
        if let (Some(midnight), Some((time, rest))) = (day_start(month, day), time_of_day(text)) {
            self.wall = Some(midnight + time);
            let time_text = &text[..text.len() - rest.len()];
            self.wall_text = Some(format!("{month:02}-{day:02} {time_text}"));
        }
    }

    /// Takes a number of seconds as the uptime or as a Unix time, by its size.
    pub fn set_seconds(&mut self, seconds: f64, text: &str) {
        if seconds < UNIX_TIMES_FROM {
            self.uptime = Some(seconds);
        } else if let Ok(time) = jiff::Timestamp::from_microsecond((seconds * 1e6).round() as i64) {
            let time = TimeZone::UTC.to_datetime(time);
            self.wall = day_start(time.month(), time.day()).map(|day| day + seconds % DAY);
            self.wall_text = (!text.is_empty()).then(|| text.to_owned());
        }
    }
}

/// printk can name the task or the CPU that called it: `T123` or `C4`.
fn is_caller_id(text: &str) -> bool {
    text.strip_prefix(['T', 'C']).and_then(integer).is_some()
}

/// Splits off the first word.
pub fn word(text: &str) -> (&str, &str) {
    text.split_once(' ').unwrap_or((text, ""))
}

pub fn integer(text: &str) -> Option<u64> {
    // `parse` alone would take a plus sign.
    if !text.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    text.parse().ok()
}

pub fn decimal(text: &str) -> Option<f64> {
    let (whole, fraction) = text.split_once(['.', ','])?;
    let scale = 10_u64.checked_pow(u32::try_from(fraction.len()).ok()?)?;
    Some(integer(whole)? as f64 + integer(fraction)? as f64 / scale as f64)
}

fn since_new_year(time: DateTime) -> f64 {
    time.duration_since(NEW_YEAR.into()).as_secs_f64()
}

fn day_start(month: i8, day: i8) -> Option<f64> {
    Some(since_new_year(
        Date::new(NEW_YEAR.year(), month, day).ok()?.into(),
    ))
}

/// Takes `hh:mm` from the start of `text`, as seconds since midnight.
fn hour_and_minute(text: &str) -> Option<(f64, &str)> {
    let (hour, rest) = two_digits(text, 23)?;
    let (minute, rest) = two_digits(rest.strip_prefix(':')?, 59)?;
    Some((hour * 3600.0 + minute * 60.0, rest))
}

/// Takes a number of at most two digits, which may be padded with a space, from the start of `text`.
fn two_digits(text: &str, highest: u8) -> Option<(f64, &str)> {
    let text = text.strip_prefix(' ').unwrap_or(text);
    let digits = text.bytes().take(2).take_while(u8::is_ascii_digit).count();
    let number: u8 = text[..digits].parse().ok()?;
    (number <= highest).then_some((number.into(), &text[digits..]))
}

fn time_of_day(text: &str) -> Option<(f64, &str)> {
    let (minute_start, rest) = hour_and_minute(text)?;
    let (second, rest) = two_digits(rest.strip_prefix(':')?, 60)?;
    let seconds = minute_start + second;
    let digits = rest.bytes().skip(1).take_while(u8::is_ascii_digit).count();
    if digits == 0 {
        return Some((seconds, rest));
    }
    let fraction = rest
        .get(..=digits)
        .and_then(|fraction| decimal(&format!("0{fraction}")));
    match fraction {
        Some(fraction) => Some((seconds + fraction, &rest[digits + 1..])),
        None => Some((seconds, rest)),
    }
}

fn month(name: &str) -> Option<i8> {
    // Nearly every log is in English, so that is tried first.
    let mut months = (1..).zip(MONTHS);
    if let Some((number, _)) = months.find(|(_, stems)| name.eq_ignore_ascii_case(&stems[..3])) {
        return Some(number);
    }
    if name.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let name = name.to_lowercase();
    let is_named = |stems: &str| stems.split(' ').any(|stem| name.starts_with(stem));
    let number = name
        .strip_suffix(['月', '월'])
        .and_then(|number| number.parse().ok());
    let mut months = (1..).zip(MONTHS);
    number.or_else(|| months.find_map(|(number, stems)| is_named(stems).then_some(number)))
}

/// The start of the day in `2024-05-31T`, `31.05.2024 `, `Fri May 31 `, `31. Mai ` and the like.
fn midnight(text: &str) -> Option<f64> {
    let words: Vec<_> = text.strip_suffix([' ', 'T', '_'])?.split(' ').collect();
    match words[..] {
        [date] if date.len() >= 8 => midnight_in_numbers(date),
        [weekday, date] if date.len() >= 8 && weekday.len() == 3 => midnight_in_numbers(date),
        [_, date] if date.len() >= 8 => None,
        _ => midnight_in_words(&words),
    }
}

fn midnight_in_numbers(text: &str) -> Option<f64> {
    const FORMATS: [&str; 5] = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%Y"];
    let day = FORMATS
        .iter()
        .find_map(|format| Date::strptime(format, text.trim_end_matches(',')).ok())?;
    day_start(day.month(), day.day())
}

fn midnight_in_words(words: &[&str]) -> Option<f64> {
    let is_short = |word: &&str| word.chars().count() <= 7 && !word.contains(['[', '>', '|', '"']);
    let day = |word: &&str| {
        word.trim_end_matches(['.', ',', '日', '일'])
            .parse::<i8>()
            .ok()
    };
    // A number before the weekday or the month is a line's, not the day's.
    let days: Vec<_> = words.iter().filter_map(day).collect();
    if !(2..=4).contains(&words.len()) || !words.iter().all(is_short) || days.len() != 1 {
        return None;
    }
    // Spanish Tuesday and March are both "mar", and the weekday comes first.
    let named = words.iter().rev().find_map(|word| month(word));
    // A short date in an unknown language is put in January, which keeps the times in order.
    let assumed = (words.len() <= 3).then_some(1);
    day_start(named.or(assumed)?, days[0])
}

/// Passes over the time zone and the year that may follow a time of day.
fn after_zone_and_year(text: &str) -> &str {
    let zone = text
        .bytes()
        .take_while(|byte| b"Z+-:0123456789".contains(byte))
        .count();
    let mut rest = text[zone..].trim_start();
    for _ in 0..2 {
        let length = rest.bytes().take_while(u8::is_ascii_alphanumeric).count();
        let (first, after) = rest.split_at(length);
        let is_year = length == 4 && first.starts_with(['1', '2']) && integer(first).is_some();
        let is_zone = (3..=4).contains(&length)
            && first.bytes().all(|byte| byte.is_ascii_uppercase())
            && (first.ends_with('T') || first == "UTC");
        if (is_year || is_zone) && (after.is_empty() || after.starts_with([' ', '['])) {
            rest = after.trim_start();
        }
    }
    rest
}

/// Reads the minute of `dmesg -H`: `Dec14 19:24` or `Dec 4 19:24`.
fn minute(text: &str) -> Option<f64> {
    let (day, time) = text.rsplit_once(' ')?;
    let name = day.trim_end_matches(|c: char| c.is_ascii_digit());
    let (time, rest) = hour_and_minute(time)?;
    let day = day_start(
        month(name.trim()).unwrap_or(1),
        day[name.len()..].parse().ok()?,
    )?;
    rest.is_empty().then_some(day + time)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_date_gives_the_same_time() {
        for text in [
            "2024-03-01T00:00:07Z",
            "2024-03-01 00:00:07,000",
            "Fri Mar 1 00:00:07 2024",
            "Fri 2024-03-01 00:00:07 UTC",
            "1709251207.000000",
            "Mär 01 00:00:07",
            "ven. mars 1 00:00:07 2024",
            "3月 01 00:00:07",
            "01.03.2024 00:00:07",
        ] {
            let mut stamp = Stamp::default();
            assert_eq!(
                stamp.take_date(&format!("{text} rest")),
                Some("rest"),
                "{text}"
            );
            assert_eq!(stamp.wall, Some(60.0 * DAY + 7.0), "{text}");
        }
    }

    #[test]
    fn brackets_in_a_message_are_not_times() {
        for text in [
            "[<ffffffff81000000>] f+0x1/0x2",
            "[ib_core]",
            "[ 0] RxErr",
            "[DMA Read]",
            "[03:00.0]",
        ] {
            assert_eq!(Stamp::default().take_bracket(text), None, "{text}");
        }
    }
}
