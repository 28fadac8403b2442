//! Sizes, counts and times, as people type and read them.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

/// Reads `4096`, `100,000 bytes`, `512k`, `512Mi`, `4MiB` or `1.5G`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let wrong = || format!("`{text}` is not a size; write it as 4096, 512k, 4MiB or 1.5G");
    let plain = plain(text).ok_or_else(wrong)?;
    let plain = ["bytes", "byte", "b"].iter().find_map(|unit| plain.strip_suffix(unit)).unwrap_or(&plain);
    // There is no fraction of a byte, and much of the world writes a thousand as 1.000.
    if plain.contains('.') && !plain.contains(char::is_alphabetic) {
        return Err(wrong());
    }
    parse_size::Config::new().with_binary().parse_size(plain).map_err(|_| wrong())
}

/// Reads `1000` or `1,000`, if it is in `range`.
pub fn count_in<T>(range: RangeInclusive<T>) -> impl Fn(&str) -> Result<T, String> + Clone
where
    T: FromStr + PartialOrd + Display + Clone,
{
    move |text| match plain(text).and_then(|digits| digits.parse().ok()) {
        None => Err(format!("`{text}` is not a count; write a whole number, as in 20 or 1,000")),
        Some(number) if range.contains(&number) => Ok(number),
        Some(number) if number < *range.start() => Err(format!("the least is {}", range.start())),
        Some(_) => Err(format!("the most is {}", range.end())),
    }
}

/// Reads `30`, `30s`, `250ms`, `5mins`, `1hr`, `2 days` or a sum such as `1h30m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    /// Beyond this, adding the time to a clock could overflow.
    const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);
    let time = plain(text).and_then(|plain| {
        let unit = if plain.contains(char::is_alphabetic) { "" } else { "s" };
        humantime::parse_duration(&(plain + unit)).ok()
    });
    time.filter(|time| *time <= LONGEST)
        .ok_or_else(|| format!("`{text}` is not a time; write it as 30, 30s, 5m, 1.5h or 1h30m"))
}

/// Like [`parse_duration`], but refuses zero.
pub fn parse_period(text: &str) -> Result<Duration, String> {
    match parse_duration(text)? {
        Duration::ZERO => Err("the time must be more than zero, as in 30s".into()),
        period => Ok(period),
    }
}

/// In lower case, and with no marks between thousands. `None` if a mark stands anywhere else, since `1,5G` would
/// otherwise be read as 15G.
fn plain(text: &str) -> Option<String> {
    let text = text.trim().to_lowercase();
    let digits = |part: &str| part.bytes().take_while(u8::is_ascii_digit).count();
    let mut plain = String::from(if text.starts_with('.') { "0" } else { "" });
    for part in text.split(|mark: char| mark == ',' || mark.is_whitespace()) {
        let splits_a_number = plain.ends_with(|last: char| last.is_ascii_digit()) && digits(part) > 0;
        if splits_a_number && (digits(part) != 3 || digits(&plain) != plain.len() || plain.starts_with('0')) {
            return None;
        }
        plain += part;
    }
    Some(plain)
}

/// `512 B`, `1.5 KiB`, `20.0 MiB`.
pub fn bytes(amount: u64) -> String {
    if amount < 1024 {
        return format!("{amount} B");
    }
    let mut value = amount as f64 / 1024.0;
    for unit in ["KiB", "MiB", "GiB", "TiB", "PiB"] {
        if value < 1023.95 {
            return format!("{value:.1} {unit}");
        }
        value /= 1024.0;
    }
    format!("{value:.1} EiB")
}

/// `512 B`, `97.7 KiB (100,000 bytes)`: for a figure that a budget may be set by.
pub fn exact_bytes(amount: u64) -> String {
    if amount < 1024 { bytes(amount) } else { format!("{} ({} bytes)", bytes(amount), count(amount)) }
}

/// `1,234,567`.
pub fn count(amount: u64) -> String {
    let digits = amount.to_string();
    let mut grouped = String::with_capacity(digits.len() * 4 / 3);
    for (index, digit) in digits.char_indices() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            grouped.push(',');
        }
        grouped.push(digit);
    }
    grouped
}

/// `250ms`, `4.2s`, `3m05s`, `2h10m`.
pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{}ms", time.as_millis()),
        1..60 => format!("{:.1}s", time.as_secs_f64()),
        s @ 60..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s => format!("{}h{:02}m", s / 3600, s / 60 % 60),
    }
}

/// `1 block`, `2,000 blocks`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, size) in [("0", 0), ("512k", 512 << 10), ("4MiB", 4 << 20), ("1.5 G", 3 << 29)] {
            assert_eq!(parse_size(text), Ok(size));
        }
        for (text, size) in [("512Mi", 512 << 20), ("1Gi", 1 << 30), ("2 KB", 2048), (".5m", 512 << 10)] {
            assert_eq!(parse_size(text), Ok(size));
        }
        for text in ["100,000 bytes", "100,000", "100 000 B", "100\u{a0}000", "100_000", " 100000\r\n"] {
            assert_eq!(parse_size(text), Ok(100_000), "{text}");
        }
        for text in ["", "-1", "k", "1.5", "1.000", "1,5G", "0,500G", "1.5,000k", "1 2", "4x", "99999999999T"]
        {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times() {
        for (text, ms) in [("30", 30_000), ("0.5s", 500), ("250ms", 250), ("5m", 300_000)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(ms)));
        }
        for (text, ms) in
            [("1h30m", 5_400_000), ("1d 2H 3min", 93_780_000), ("3m05s", 185_000), ("1s500ms", 1500)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(ms)));
        }
        for (text, seconds) in [("5mins", 300), ("1hr", 3600), ("5M", 300), ("2 hours, 1 minute", 7260)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)));
        }
        for text in ["1h30", "1,5h", "1hm", "1 2", "1h-5m", "1:30", "1hé"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
        for text in ["", "-1", "5x", "1.2.3", "nan", "99999999999999d", "0"] {
            assert!(parse_period(text).is_err(), "{text}");
        }
    }

    #[test]
    fn counts() {
        let parse = count_in(1..=2000u32);
        assert_eq!([parse("1,000"), parse("7")], [Ok(1000), Ok(7)]);
        assert_eq!(
            [parse("0"), parse("2,001")],
            [Err("the least is 1".into()), Err("the most is 2000".into())]
        );
        assert!(["", "1,5", "1.5", "-1", "1k"].iter().all(|text| parse(text).is_err()));
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn what_a_report_prints_is_read_back(amount: u64, shift in 1..64u32, seconds in 0..3600u64) {
            let amount = amount >> shift;
            assert_eq!(parse_size(&format!("{} bytes", count(amount))), Ok(amount));
            assert_eq!(count_in(0..=u64::MAX)(&count(amount)), Ok(amount));
            assert!(parse_size(&bytes(amount)).unwrap().abs_diff(amount) <= amount / 19);
            let time = Duration::from_secs(seconds);
            assert_eq!(parse_duration(&duration(time)), Ok(time));
        }

        #[test]
        fn case_never_matters(text in "[0-9.,_ ekKmMiBbhsé-]{0,24}") {
            assert_eq!(parse_size(&text).ok(), parse_size(&text.to_uppercase()).ok());
            assert_eq!(parse_duration(&text).ok(), parse_duration(&text.to_uppercase()).ok());
        }
    }

    #[test]
    fn figures_read_well() {
        assert_eq!([bytes(1023), bytes(1536), bytes((1 << 20) - 1)], ["1023 B", "1.5 KiB", "1.0 MiB"]);
        assert_eq!([count(0), count(999), count(1_234_567)], ["0", "999", "1,234,567"]);
        assert_eq!(duration(Duration::from_secs(185)), "3m05s");
    }
}
