//! One page that works offline. The data is JSON inside it, which the script only ever shows as text.

mod alike;
mod chart;
mod data;
mod names;
mod panels;
mod processes;
mod rows;
mod timeline;

use std::io::{self, Write};

use heaptrace_profile::Profile;

use super::Style;

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("style.css");
const SCRIPTS: [&str; 12] = [
    include_str!("common.js"),
    include_str!("search.js"),
    include_str!("charts.js"),
    include_str!("panels.js"),
    include_str!("overview.js"),
    include_str!("processes.js"),
    include_str!("tree.js"),
    include_str!("flame.js"),
    include_str!("labels.js"),
    include_str!("detail.js"),
    include_str!("table.js"),
    include_str!("main.js"),
];

pub fn write(profile: &Profile, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    // In JSON `<` occurs only in strings, and without it no name can end the script element.
    let json = serde_json::to_string(&data::Page::new(profile, style))?.replace('<', "\\u003c");
    write!(out, "{PAGE}<style>\n{STYLE}</style>\n")?;
    writeln!(out, "<script id=\"data\" type=\"application/json\">{json}</script>")?;
    writeln!(out, "<script>\n\"use strict\";\n{}</script>", SCRIPTS.concat())
}
