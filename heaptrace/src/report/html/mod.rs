//! One page that works offline. The data is JSON inside it, which the script only ever shows as text.

mod data;

use std::io::{self, Write};

use crate::model::Profile;

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("style.css");
const SCRIPTS: [&str; 5] = [
    include_str!("common.js"),
    include_str!("charts.js"),
    include_str!("flame.js"),
    include_str!("table.js"),
    include_str!("main.js"),
];

/// `wrappers` are the user's own, for the table's view by caller.
pub fn write(profile: &Profile, wrappers: &[String], out: &mut dyn Write) -> io::Result<()> {
    // In JSON `<` occurs only in strings, and without it no name can end the script element.
    let json = serde_json::to_string(&data::Page::new(profile, wrappers))?.replace('<', "\\u003c");
    write!(out, "{PAGE}<style>\n{STYLE}</style>\n")?;
    writeln!(out, "<script id=\"data\" type=\"application/json\">{json}</script>")?;
    writeln!(out, "<script>\n\"use strict\";\n{}</script>", SCRIPTS.concat())
}
