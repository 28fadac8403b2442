//! What one holder is, in words.

use heaptrace_profile::holders::{Holder, Runtime};
use heaptrace_profile::units::count;

use crate::words::processes;

const LONG_TYPE: usize = 60;

/// `shop.cache, a dict of 2.1 million Product, in 4 processes`.
pub(crate) fn describe(holder: &Holder) -> String {
    let many = (holder.processes > 1).then(|| format!("in {}", processes(holder.processes)));
    Vec::from_iter([Some(holder.path.clone()), contents(holder), many].into_iter().flatten()).join(", ")
}

fn contents(holder: &Holder) -> Option<String> {
    // What a runtime keeps for itself has no one type.
    if holder.is_unnamed && [Runtime::Java, Runtime::JavaScript].contains(&holder.runtime) {
        return None;
    }
    let short = |name: &String| type_name(name, holder.length.unwrap_or(2));
    let number = holder.length.filter(|length| *length > 0).map(|length| match length as f64 / 1e6 {
        millions @ 1.0.. => format!("{millions:.1} million"),
        _ => count(length),
    });
    let linked = if holder.is_linked { "linked " } else { "" };
    let elements = match (number, holder.element_type.as_ref().map(short)) {
        (Some(number), Some(name)) => Some(format!("{number} {linked}{name}")),
        (Some(number), None) => {
            Some(format!("{number} item{}", if holder.length == Some(1) { "" } else { "s" }))
        }
        (None, name) => name,
    };
    let whole = holder.type_name.as_ref().map(|name| type_name(name, 1)).map(|name| {
        // A block with no type goes by what it looks like.
        match name {
            _ if name.ends_with("B)") => format!("a block of {name}"),
            _ if name.starts_with("[]") && elements.is_some() => "a slice".into(),
            _ if name.ends_with("[]") && elements.is_some() && holder.runtime == Runtime::Java => {
                "an array".into()
            }
            _ => format!("{} {name}", article(&name)),
        }
    });
    match (whole, elements) {
        (Some(whole), Some(elements)) if !whole.ends_with("B)") => Some(format!("{whole} of {elements}")),
        (whole, None) => whole,
        (_, elements) => elements,
    }
}

/// Of so many objects.
pub(crate) fn type_name(name: &str, number: u64) -> String {
    match name.floor_char_boundary(LONG_TYPE) {
        // Python's type would read as the unit.
        _ if name == "bytes" => format!("bytes object{}", if number == 1 { "" } else { "s" }),
        _ if name == "byte" && number != 1 => "bytes".into(),
        cut if cut < name.len() => format!("{}…", &name[..cut]),
        _ => name.into(),
    }
}

fn article(name: &str) -> &'static str {
    let name = name.trim_start_matches('_').to_lowercase();
    let is_vowel = name.starts_with(['a', 'e', 'i', 'o'])
        || ["unord", "lru", "nd"].iter().any(|it| name.starts_with(it));
    if is_vowel { "an" } else { "a" }
}
