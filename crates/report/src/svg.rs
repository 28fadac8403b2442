//! A flame graph, drawn by inferno.

use std::io::{self, Write};

use heaptrace_profile::text::printable;
use heaptrace_profile::{Profile, Site};
use inferno::flamegraph::color::{BasicPalette, Palette};
use inferno::flamegraph::{Options, TextTruncateDirection, from_lines};

use super::folded::{for_each_line, xml_text};
use super::summary;

/// In percent of the whole. It bounds the file's size, however many sites there are.
const NARROWEST: f64 = 0.05;

/// About how many bytes [`write`] takes: inferno is given every stack as text, and keeps a box for each frame.
pub fn memory_needed(profile: &Profile) -> u64 {
    const BOX_BYTES: usize = 64;
    let process_name =
        profile.processes.iter().map(|process| printable(&process.name).len()).max().unwrap_or(0);
    let of_site = |site: &Site| {
        let frames = site.common_frames(profile.view.group_by).iter();
        process_name
            + frames.map(|frame| printable(&super::folded::label(frame)).len() + BOX_BYTES).sum::<usize>()
    };
    let drawn = profile.sites.iter().filter(|site| site.totals.get(profile.view.ranked_by) > 0);
    drawn.map(|site| of_site(site) as u64).sum()
}

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut lines = Vec::new();
    for_each_line(profile, |line| {
        lines.push(Box::<str>::from(line));
        Ok(())
    })?;
    let title = xml_text(&summary::headline(profile));
    if lines.is_empty() {
        return write_empty(&[title, xml_text(&summary::answer(profile))], out);
    }
    let mut weights = profile.sites.iter().map(|site| site.totals.get(profile.view.ranked_by));
    if weights.try_fold(0, u64::checked_add).is_none() {
        return write_empty(
            &[title, "The figures add up to too much to draw: the input is damaged.".into()],
            out,
        );
    }
    let mut subtitle =
        [summary::warnings(profile), summary::omissions(profile), summary::limits(profile)].concat();
    subtitle.push(format!("Frames under {NARROWEST}% are not drawn."));

    let mut options = Options::default();
    options.title = title;
    options.subtitle = Some(xml_text(&subtitle.join(" ")));
    options.count_name = if profile.view.ranked_by.is_count() { "blocks" } else { "bytes" }.into();
    options.colors = Palette::Basic(BasicPalette::Mem);
    options.deterministic = true;
    options.min_width = NARROWEST;
    options.text_truncate_direction = TextTruncateDirection::Right;
    // inferno hides the kind of a writer's error, which tells a closed pipe from a failure.
    let mut svg = Vec::new();
    from_lines(&mut options, lines.iter().map(|line| &**line), &mut svg)?;
    out.write_all(&svg)
}

/// inferno refuses to draw nothing.
fn write_empty(lines: &[String], out: &mut dyn Write) -> io::Result<()> {
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="80" font-family="monospace">"#
    )?;
    for (index, line) in lines.iter().enumerate() {
        let text = line.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        writeln!(out, r#"<text x="10" y="{}" font-size="14">{text}</text>"#, 30 + 24 * index)?;
    }
    writeln!(out, "</svg>")
}
