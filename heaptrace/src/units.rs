//! Sizes, counts and times, as people type and read them.

use std::time::Duration;

/// Reads `4096`, `512k`, `4MiB` or `1.5G`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let wrong = || format!("`{text}` is not a size; write it as 4096, 512k or 4MiB");
    let (number, unit) = split_unit(text);
    let shift = match unit.as_str() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return Err(wrong()),
    };
    if let Ok(whole) = number.parse::<u64>() {
        return whole.checked_mul(1 << shift).ok_or_else(wrong);
    }
    let bytes = number.parse::<f64>().map_err(|_| wrong())? * (1u64 << shift) as f64;
    if shift == 0 || bytes >= u64::MAX as f64 {
        return Err(wrong());
    }
    Ok(bytes.round() as u64)
}

/// Reads `30`, `30s`, `250ms`, `5m`, `2h`, `1d` or a sum such as `1h30m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    /// Beyond this, adding the time to a clock could overflow.
    const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);
    let wrong = || format!("`{text}` is not a time; write it as 30, 30s, 5m or 1h30m");
    let (mut rest, mut seconds, mut last_scale) = (text.trim().to_owned(), 0.0, f64::INFINITY);
    loop {
        let (number, after) = split_unit(&rest);
        let (unit, after) =
            after.split_at(after.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(after.len()));
        let scale = match unit {
            // The 30 of `1h30` could be minutes or seconds.
            "" if last_scale.is_infinite() && after.is_empty() => 1.0,
            "ms" => 0.001,
            "s" | "sec" => 1.0,
            "m" | "min" => 60.0,
            "h" => 3600.0,
            "d" => 86_400.0,
            _ => return Err(wrong()),
        };
        if scale >= last_scale {
            return Err(wrong());
        }
        seconds += number.parse::<f64>().map_err(|_| wrong())? * scale;
        if after.is_empty() {
            return Duration::try_from_secs_f64(seconds)
                .ok()
                .filter(|time| *time <= LONGEST)
                .ok_or_else(wrong);
        }
        (rest, last_scale) = (after.to_owned(), scale);
    }
}

/// Like [`parse_duration`], but refuses zero.
pub fn parse_period(text: &str) -> Result<Duration, String> {
    match parse_duration(text)? {
        Duration::ZERO => Err("the time must be more than zero, as in 30s".into()),
        period => Ok(period),
    }
}

fn split_unit(text: &str) -> (&str, String) {
    let text = text.trim();
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    (&text[..end], text[end..].trim_start().to_ascii_lowercase())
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
pub(crate) fn exact_bytes(amount: u64) -> String {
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
pub(crate) fn counted(number: u64, noun: &str) -> String {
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
        for text in ["", "-1", "k", "1.5", "1,024", "4x", "99999999999T", "1e3"] {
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
        for text in ["1h30", "30m1h", "5m5m", "1hm", "1 2", "1h-5m", "1:30", "1hé"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
        for text in ["", "-1", "5x", "1.2.3", "nan", "99999999999999d", "0"] {
            assert!(parse_period(text).is_err(), "{text}");
        }
    }

    #[test]
    fn figures_read_well() {
        assert_eq!([bytes(1023), bytes(1536), bytes((1 << 20) - 1)], ["1023 B", "1.5 KiB", "1.0 MiB"]);
        assert_eq!([count(0), count(999), count(1_234_567)], ["0", "999", "1,234,567"]);
        assert_eq!(duration(Duration::from_secs(185)), "3m05s");
    }
}
