//! The report for reading: the answer, then processes, sites and totals.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Write};

use heaptrace_profile::text::printable;
use heaptrace_profile::units::{bytes, count};
use heaptrace_profile::{Frame, Peak, Profile, Site, Totals};

use super::summary::{self, Figures, counted, share};
use super::{ending, notes, peak, resident};
use crate::words::{LONG_NAME, shorten};

const PROCESSES: usize = 10;
const GOROUTINES: usize = 5;
/// Frames shown from the caller outward, and at the thread's end of a longer stack.
const INNER_FRAMES: usize = 10;
const OUTER_FRAMES: usize = 4;
const LONG_PATH: usize = 48;

pub fn write(profile: &Profile, full: bool, out: &mut dyn Write) -> io::Result<()> {
    let names = profile.processes.iter().map(|process| (process.pid, &*process.name)).collect();
    let mut page = Page { profile, names, full, out };
    page.lines(peak::opening(profile))?;
    if let Some(verdict) = &profile.verdict {
        let mut remarks =
            [ending::remarks(profile), summary::warnings(profile), notes::sentences(profile)].concat();
        remarks.extend(summary::cost(profile));
        page.lines(super::verdict::lines(profile, verdict, remarks))?;
        let mut sites = profile.sites.iter().enumerate().filter(|_| full);
        return sites
            .try_for_each(|(index, site)| page.site(index + 1, site))
            .and_then(|()| page.out.flush());
    }
    page.lines(summary::warnings(profile).iter().map(|warning| format!("Warning: {warning}")))?;
    profile.leading_peak().map_or(Ok(()), |peak| page.peak(peak))?;
    page.processes()?;
    for (index, site) in profile.sites.iter().enumerate() {
        page.site(index + 1, site)?;
    }
    let goroutines = crate::goroutines::listing(&profile.goroutines, GOROUTINES);
    if !goroutines.is_empty() {
        page.heading(&goroutines.title).and_then(|()| page.lines(goroutines.lines()))?;
    }
    page.findings()?;
    for table in resident::tables(profile) {
        page.line("")?;
        page.lines(table.lines())?;
    }
    page.footer()?;
    page.out.flush()
}

struct Page<'a> {
    profile: &'a Profile,
    names: BTreeMap<u32, &'a str>,
    full: bool,
    out: &'a mut dyn Write,
}

impl Page<'_> {
    /// All text goes through here, so no name can drive the terminal.
    fn line(&mut self, text: &str) -> io::Result<()> {
        writeln!(self.out, "{}", printable(text))
    }

    fn lines(&mut self, lines: impl IntoIterator<Item = String>) -> io::Result<()> {
        lines.into_iter().try_for_each(|line| self.line(&line))
    }

    /// The first line of a paragraph.
    fn heading(&mut self, text: &str) -> io::Result<()> {
        self.line("").and_then(|()| self.line(text))
    }

    fn processes(&mut self) -> io::Result<()> {
        let profile = self.profile;
        if profile.processes.len() < 2 || profile.view.base.is_some() {
            return Ok(());
        }
        self.heading("    PID  Processes")?;
        let listed = profile.processes.len().min(PROCESSES.max(profile.sites.len()));
        for process in &profile.processes[..listed] {
            let pid = if process.pid == 0 { "-".into() } else { process.pid.to_string() };
            let figures = Figures::plain(profile, &process.totals).ranked();
            let state = if process.exited { ", exited" } else { "" };
            self.line(&format!("{pid:>7}  {:<15}  {figures}{state}", process.name))?;
        }
        if let rest @ [_, ..] = &profile.processes[listed..] {
            let totals = Totals::sum(false, rest.iter().map(|process| &process.totals));
            let more = format!("{} more", count(rest.len() as u64));
            self.line(&format!("{:>7}  {more:<15}  {}", "", Figures::plain(profile, &totals).ranked()))?;
        }
        Ok(())
    }

    /// The stacks that made the peak, and a heading for what was left.
    fn peak(&mut self, peak: Peak) -> io::Result<()> {
        let (profile, about) = (self.profile, summary::about(self.profile));
        for mut site in profile.view.peak_sites.iter().cloned() {
            if !self.full {
                site.fold_machinery();
            }
            let (held, part) = (bytes(site.bytes_at_peak), share(site.bytes_at_peak, peak.bytes));
            self.heading(&format!("{about}{held} at the peak, {part}: {}", self.origin(&site)))?;
            let facts = [vec![Figures::of(profile, &site).allocated()], summary::blocks(&site)].concat();
            self.line(&format!("    {}", facts.join("; ")))?;
            if let Some(merged) = site.merged {
                self.line(&format!(
                    "    {} merged; the heaviest at the peak:",
                    counted(merged.stacks, "stack")
                ))?;
            }
            self.stack(&site)?;
        }
        if !profile.sites.is_empty() {
            self.heading("Still live at exit")?;
        }
        Ok(())
    }

    /// The caller and, among several, its process.
    fn origin(&self, site: &Site) -> String {
        let origin = summary::origin(site);
        let name = site.program.as_deref().or(self.names.get(&site.pid).copied()).unwrap_or("pid");
        let pids = site.by_process.iter().map(|share| share.pid);
        match site.by_process[..] {
            [] if self.names.len() > 1 => format!("{origin} [{name} {}]", site.pid),
            [] => origin,
            _ => format!("{origin} [{name}, {}]", summary::some_processes(pids)),
        }
    }

    fn site(&mut self, rank: usize, site: &Site) -> io::Result<()> {
        let (profile, metric) = (self.profile, self.profile.view.ranked_by);
        let figures = Figures::of(profile, site);
        let part = share(site.totals.get(metric), profile.totals.get(metric));
        self.heading(&format!("#{rank:<2} {}, {part}: {}", figures.ranked(), self.origin(site)))?;

        if site.is_holder() {
            return Ok(());
        }
        let mut facts = Vec::new();
        if let Some(base) = site.base {
            facts.push(format!("was {}", summary::amount(metric, base.get(metric))));
        } else if profile.method.tracked_frees {
            facts.push(figures.allocated());
        }
        facts.extend(summary::blocks(site));
        self.line(&format!("    {}", facts.join("; ")))?;
        for line in summary::checks(site).into_iter().chain(summary::split(site, metric)) {
            self.line(&format!("    {line}"))?;
        }
        if let Some(trend) = site.trend {
            self.line(&format!("    {} {}", sparkline(&site.history, 20), summary::trend_of(site, trend)))?;
        }
        if let Some(merged) = site.merged {
            let part = share(merged.heaviest.get(metric), site.totals.get(metric));
            let part = if site.base.is_some() { String::new() } else { format!(" has {part}") };
            self.line(&format!("    {} merged; the heaviest{part}:", counted(merged.stacks, "stack")))?;
        }
        self.stack(site)
    }

    fn stack(&mut self, site: &Site) -> io::Result<()> {
        let end = site.caller.saturating_sub(1);
        // An addon's own functions part what lies inside the caller.
        let parts = (1..end).filter(|at| site.frames[*at].is_addons_own()).chain([end]);
        let inside = parts.scan(1, |start, end| Some(std::mem::replace(start, end + 1)..end));
        let middle = site.caller + INNER_FRAMES..site.frames.len().saturating_sub(OUTER_FRAMES);
        let is_script = site.caller_frame().and_then(Frame::language).is_some();
        let inner_noun = if is_script || site.library_call(|name| name.into()).is_some() {
            "library frame"
        } else {
            "wrapper frame"
        };
        let mut gaps = Vec::from_iter(inside.map(|gap| (gap, inner_noun)).chain([(middle, "more frame")]));
        gaps.retain(|(gap, _)| !self.full && gap.len() > 1);
        for (index, frame) in site.frames.iter().enumerate() {
            match gaps.iter().find(|(gap, _)| gap.contains(&index)) {
                Some((gap, noun)) if gap.start == index => {
                    self.line(&format!("      ... {} (--full-stacks)", counted(gap.len() as u64, noun)))?;
                }
                Some(_) => {}
                None => {
                    let mark = if index == site.caller { '>' } else { ' ' };
                    self.line(&format!("    {mark} {}", self.frame(frame)))?;
                }
            }
        }
        if !site.complete {
            let cause = summary::why_site_incomplete(site);
            self.line(&format!("      [incomplete stack: {cause}]"))?;
        }
        Ok(())
    }

    fn frame(&self, frame: &Frame) -> String {
        let mut text = match (frame.runtime(), frame.inlined) {
            (Some(language), _) => format!("{:<14}", format!("({language})")),
            (None, true) => format!("{:<14}", "(inlined)"),
            (None, false) => format!("{:#014x}", frame.address),
        };
        if frame.function.is_none() && frame.offset.is_none() {
            text += " ??";
        } else {
            let label = frame.label();
            text += " ";
            text += &if self.full { Cow::Borrowed(&*label) } else { shorten(&label) };
        }
        if let Some(offset) = frame.function_offset.filter(|_| !frame.inlined) {
            text += &format!("+{offset:#x}");
        }
        if let Some(source) = frame.source() {
            text += " at ";
            text += &if self.full { Cow::Borrowed(&*source) } else { tail(&source) };
        }
        let labelled_by_module = frame.function.is_none() && frame.offset.is_some();
        if let Some(module) =
            frame.module_name().filter(|_| !labelled_by_module && !frame.inlined && frame.runtime().is_none())
        {
            text += &format!(" ({module})");
        }
        text
    }

    fn findings(&mut self) -> io::Result<()> {
        for finding in summary::findings(self.profile) {
            self.heading(&finding.title)?;
            self.lines(finding.rows.iter().map(|(figure, caller, _)| format!("  {figure:>18}  {caller}")))?;
        }
        Ok(())
    }

    fn footer(&mut self) -> io::Result<()> {
        let profile = self.profile;
        self.heading(&summary::total(profile))?;
        let remarks = [summary::omissions(profile), summary::remarks(profile)].concat();
        self.lines(remarks.into_iter().chain(summary::nameless(profile)))?;
        if let Some(internal) = &profile.method.internal {
            self.heading("Internal statistics")?;
            let width = internal.counters.keys().map(String::len).max().unwrap_or(0).min(LONG_NAME);
            for (name, value) in &internal.counters {
                self.line(&format!("  {name:<width$}  {:>15}", count(*value)))?;
            }
            self.lines(internal.probes.iter().map(|probe| format!("  {probe}")))?;
        }
        Ok(())
    }
}

/// The shape of a history, from zero to its highest point.
pub fn sparkline(history: &[u64], width: usize) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let high = history.iter().copied().max().unwrap_or(0).max(1) as f64;
    let bar = |points: &[u64]| BARS[(points[points.len() - 1] as f64 / high * 7.0).round() as usize];
    history.chunks(history.len().div_ceil(width).max(1)).map(bar).collect()
}

/// The last directory and the file name of a long path.
fn tail(path: &str) -> Cow<'_, str> {
    match path.rmatch_indices('/').nth(1) {
        Some((at, _)) if path.len() > LONG_PATH => format!("…{}", &path[at..]).into(),
        _ => path.into(),
    }
}
