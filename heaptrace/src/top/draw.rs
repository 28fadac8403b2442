//! Draws the screen around the table: the totals, the selected stack, the keys and the help.

use heaptrace_profile::frame::file_name;
use heaptrace_profile::text::printable;
use heaptrace_profile::units::{bytes, count};
use heaptrace_profile::{Metric, Reason, Sampling, Site};
use heaptrace_report::summary::{self, Figures, counted};
use heaptrace_report::words::shorten;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Paragraph, Wrap};

use super::ranking::Ranking;
use super::state::{KEYS, Mode, State};
use super::table;

/// All text from a target goes through here, so no name can drive the terminal.
fn safe(text: &str) -> Span<'static> {
    printable(text).into_owned().into()
}

pub fn draw(frame: &mut Frame, state: &mut State) {
    let [title, totals, trust, body, keys] =
        Layout::vertical([Length(1), Length(1), Length(1), Fill(1), Length(1)]).areas(frame.area());
    draw_title(frame, title, state);
    frame.render_widget(footer(state), keys);
    if !state.ranking.has_figures() {
        return frame.render_widget(" Reading symbols…".dim(), totals);
    }
    frame.render_widget(totals_line(&state.ranking), totals);
    frame.render_widget(trust_line(state), trust);
    match (state.mode, state.ranking.selected()) {
        (Mode::Help, _) => draw_page(frame, body, state, " Notes and keys ".into(), help(state)),
        (Mode::Stack, Some(site)) => {
            let (title, lines) = (site_title(&state.ranking), details(&state.ranking, site, true));
            draw_page(frame, body, state, title, lines);
        }
        _ => draw_sites(frame, body, state),
    }
}

fn draw_title(frame: &mut Frame, area: Rect, state: &State) {
    let profile = &state.ranking.shown;
    let mut right = Line::from(format!(
        " {}  cost {:.1}% of a CPU ",
        summary::time(profile.method.capture.duration_ms),
        state.status.overhead_percent
    ));
    if state.paused {
        right.spans.insert(0, " PAUSED ".bold().yellow());
    }
    let subject = if profile.processes.is_empty() { String::new() } else { summary::subject(profile) };
    let [left_area, right_area] = Layout::horizontal([Fill(1), Length(right.width() as u16)]).areas(area);
    frame.render_widget(Line::from(vec![" heaptrace  ".bold(), safe(&subject)]).reversed(), left_area);
    frame.render_widget(right.reversed(), right_area);
}

fn totals_line(ranking: &Ranking) -> Line<'static> {
    let profile = &ranking.shown;
    let figures = Figures::plain(profile, &profile.totals);
    let mut line = Line::from(format!(" {}", figures.ranked()).bold());
    let rate = table::rate(ranking, profile.view.change, Metric::new(profile.method.tracked_frees, false));
    if rate.content != "0" {
        line.extend(["  ".into(), rate.bold()]);
    }
    if profile.method.tracked_frees {
        let verb = summary::Words::of(profile.measure()).allocated;
        let about = if profile.method.capture.sampling.is_some() { "~" } else { "" };
        line.push_span(format!("  {about}{} {verb}", bytes(profile.totals.alloc_bytes)));
    }
    line
}

/// Whether the figures can be taken as they stand. The gravest comes first.
fn trust_line(state: &State) -> Line<'static> {
    let profile = &state.ranking.shown;
    let mut parts = vec![match profile.method.lost.events {
        0 => "No events lost".dim(),
        lost => format!("LOST {}: figures are uncertain", counted(lost, "event")).red().bold(),
    }];
    parts.push(match profile.method.capture.sampling {
        None => "not sampled".dim(),
        Some(Sampling::OnlyNth(n)) => format!("estimates: 1 in {} sampled", count(n)).yellow(),
        Some(Sampling::SampleBytes(mean)) => format!("estimates: sampled per {}", bytes(mean)).yellow(),
    });
    if profile.method.lost.stacks > 0 {
        parts.push(format!("{} cut short", counted(profile.method.lost.stacks, "stack")).yellow());
    }
    let capture = &profile.method.capture;
    let limits = [capture.min_size.or(capture.max_size).is_some(), capture.min_age_ms > 0];
    let others = limits.into_iter().chain([state.status.advice.is_some()]).filter(|holds| *holds).count();
    if let notes @ 1.. = profile.notes.len() + others {
        parts.push(format!("{} (?)", counted(notes as u64, "note")).yellow());
    }
    let gaps = [" "].into_iter().chain(std::iter::repeat(" · "));
    gaps.zip(parts).flat_map(|(gap, part)| [gap.dim(), part]).collect()
}

fn footer(state: &State) -> Line<'static> {
    let keys: &[_] = match (&state.message, state.mode) {
        (Some(Ok(done)), _) => return Line::from(vec![" ".into(), safe(done).green()]),
        (Some(Err(failure)), _) => return Line::from(vec![" ".into(), safe(failure).red().bold()]),
        (_, Mode::Filter) => {
            let text = safe(state.ranking.selection.filter.as_deref().unwrap_or_default());
            let hint = "  Enter keeps it, Esc clears it".dim();
            return Line::from(vec![" Function contains: ".cyan().bold(), text, " ".reversed(), hint]);
        }
        (_, Mode::Stack | Mode::Help) => &[("q", "quit"), ("Esc", "back"), ("↑↓", "scroll")],
        (_, Mode::Sites) => &[
            ("q", "quit"),
            ("?", "help"),
            ("←→", "sort"),
            ("/", "filter"),
            ("Enter", "stack"),
            ("g", "group"),
            ("p", if state.paused { "resume" } else { "pause" }),
            ("s", "save"),
        ],
    };
    keys.iter().flat_map(|(key, job)| [format!(" {key}").cyan().bold(), format!(" {job} ").into()]).collect()
}

fn rule(title: String) -> Block<'static> {
    Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(safe(&title).not_dim())
}

/// Says what the table holds, and what the filter leaves out.
fn table_title(ranking: &Ranking) -> String {
    let profile = &ranking.shown;
    let sites = counted(profile.sites.len() as u64, "site");
    let Some(filter) = &ranking.selection.filter else { return format!(" {sites} ") };
    let hidden = profile.view.omitted.iter().find(|omitted| omitted.reason == Reason::Filter);
    let hidden = hidden.map(|hidden| {
        let amount = bytes(hidden.totals.get(Metric::new(profile.method.tracked_frees, false)));
        format!("; {} with {amount} hidden", count(hidden.sites))
    });
    format!(" {sites} matching \"{filter}\"{} ", hidden.unwrap_or_default())
}

fn draw_sites(frame: &mut Frame, area: Rect, state: &mut State) {
    let stack_height = if area.height < 12 { 0 } else { (area.height * 9 / 20).min(18) };
    let [upper, lower] = Layout::vertical([Fill(1), Length(stack_height)]).areas(area);
    let block = rule(table_title(&state.ranking));
    let inner = block.inner(upper);
    frame.render_widget(block, upper);
    let Some(site) = state.ranking.selected() else {
        let is_filtered =
            state.ranking.selection.filter.is_some() && state.ranking.shown.totals.alloc_count > 0;
        let why =
            if is_filtered { "No function matches.".into() } else { summary::answer(&state.ranking.shown) };
        let text = Paragraph::new(safe(&why)).wrap(Wrap { trim: true });
        return frame.render_widget(text, inner.inner(ratatui::layout::Margin::new(1, 1)));
    };
    let mut lines = details(&state.ranking, site, false);
    let room = usize::from(stack_height.saturating_sub(1));
    if lines.len() > room && room > 0 {
        let rest = lines.split_off(room - 1).len();
        lines.push(format!("   … {rest} more lines (Enter)").dim().into());
    }
    frame.render_widget(Paragraph::new(lines).block(rule(site_title(&state.ranking))), lower);
    table::draw(frame, inner, state);
}

fn site_title(ranking: &Ranking) -> String {
    let caller = summary::caller(ranking.selected().and_then(Site::caller_frame));
    format!(" #{} {caller} ", ranking.cursor() + 1)
}

/// A site's facts and its stack. Unless `whole`, names are shortened and wrappers are one line.
fn details(ranking: &Ranking, site: &Site, whole: bool) -> Vec<Line<'static>> {
    let profile = &ranking.shown;
    let (least, most) = (bytes(site.min_size), bytes(site.max_size));
    let mut facts =
        vec![if least == most { format!("{least} each") } else { format!("{least} to {most} each") }];
    facts.extend(site.trend.map(summary::trend));
    facts.extend(site.estimate.map(|estimate| counted(estimate.samples, "sample")));
    facts.extend(site.merged.map(|merged| format!("heaviest of {}", counted(merged.stacks, "stack"))));
    facts.extend(site.ages.as_ref().map(|ages| format!("oldest {}", summary::time(ages.oldest_ms))));
    if profile.processes.len() > 1 {
        facts.extend(profile.processes.iter().find(|p| p.pid == site.pid).map(|p| format!("in {}", p.name)));
        facts.extend(summary::split(site, profile.view.ranked_by));
    }
    let mut lines = vec![Line::from(safe(&format!(" {}", facts.join(" · "))))];
    if whole {
        let steady = Site { change: None, ..site.clone() };
        let figures = Figures::of(profile, &steady);
        lines.extend(profile.method.tracked_frees.then(|| format!(" {}", figures.live()).into()));
        lines.extend([format!(" {}", figures.allocated()).into(), Line::default()]);
    }

    let mut site = site.clone();
    if !whole {
        site.fold_machinery();
    }
    let site = &site;
    let skipped = if whole || site.caller < 2 { 0 } else { site.caller };
    lines.extend((skipped > 0).then(|| format!("   {skipped} frames of allocator wrappers").dim().into()));
    for (index, frame) in site.frames.iter().enumerate().skip(skipped) {
        let label = frame.label();
        let name = safe(&if whole { label.clone() } else { shorten(&label) });
        let mut line = Line::from(match index.cmp(&site.caller) {
            std::cmp::Ordering::Less => vec!["   ".into(), name.dim()],
            std::cmp::Ordering::Equal => vec![" > ".cyan().bold(), name.bold()],
            std::cmp::Ordering::Greater => vec!["   ".into(), name],
        });
        if let Some(source) = frame.source() {
            line.push_span(safe(&format!("  {}", if whole { &source } else { file_name(&source) })).cyan());
        }
        let origin =
            if frame.inlined { Some("inlined") } else { frame.function.as_ref().and(frame.module_name()) };
        line.extend(origin.map(|origin| safe(&format!("  {origin}")).dim()));
        lines.push(line);
    }
    if !site.complete {
        let cause = summary::why_site_incomplete(site);
        lines.push(format!("   incomplete stack: {cause}").yellow().into());
    }
    lines
}

fn help(state: &State) -> Vec<Line<'static>> {
    let profile = &state.ranking.shown;
    let note = |text: &str| safe(&format!(" {text}"));
    let mut lines: Vec<Line> =
        summary::warnings(profile).iter().map(|text| note(text).yellow().into()).collect();
    lines.extend(summary::remarks(profile).iter().map(|text| note(text).into()));
    let told = profile.method.overhead.as_ref().is_some_and(|overhead| overhead.advice.is_some());
    lines.extend(state.status.advice.filter(|_| !told).map(|advice| note(advice).into()));
    lines.extend([note("Rates cover the last 5 to 10 seconds.").into(), Line::default()]);
    lines.extend(KEYS.map(|(key, job)| Line::from(vec![format!(" {key:<9}").cyan().bold(), job.into()])));
    lines
}

/// Text that scrolls, with long lines continued on the next.
fn draw_page(frame: &mut Frame, area: Rect, state: &mut State, title: String, lines: Vec<Line<'static>>) {
    let lines: Vec<Line> = lines.iter().flat_map(|line| fold(line, area.width.into())).collect();
    state.page = usize::from(area.height.saturating_sub(1));
    state.first_line = state.first_line.min(lines.len().saturating_sub(state.page));
    let mut block = rule(title);
    if let below @ 1.. = lines.len().saturating_sub(state.first_line + state.page) {
        block = block.title(Line::from(format!(" ↓ {below} more ")).right_aligned());
    }
    let visible: Vec<Line> = lines.into_iter().skip(state.first_line).take(state.page).collect();
    frame.render_widget(Paragraph::new(visible).block(block), area);
}

/// Breaks between words where it can. ratatui's own wrapping does not tell how many lines it made.
fn fold(line: &Line, width: usize) -> Vec<Line<'static>> {
    const INDENT: &str = "     ";
    let (mut done, mut current, mut used) = (Vec::new(), Line::default(), 0);
    for span in &line.spans {
        for word in span.content.split_inclusive(' ') {
            let fits_a_line = Span::raw(word).width() + INDENT.len() <= width;
            let pieces: Vec<&str> =
                if fits_a_line { vec![word] } else { word.split_inclusive(|_| true).collect() };
            for piece in pieces {
                if used + Span::raw(piece.trim_end()).width() > width && used > INDENT.len() {
                    done.push(std::mem::replace(&mut current, INDENT.into()));
                    used = INDENT.len();
                }
                used += Span::raw(piece).width();
                current.push_span(Span::styled(piece.to_owned(), span.style));
            }
        }
    }
    done.push(current);
    done
}

#[cfg(test)]
mod tests {
    use heaptrace_profile::Selection;
    use heaptrace_profile::testing::{profile, site};
    use proptest::prelude::*;
    use ratatui::backend::TestBackend;
    use ratatui::crossterm::event::KeyCode;

    use super::super::state::Action;
    use super::*;

    fn state(sites: u64, lost: u64) -> State {
        let mut state = State::new(Ranking::new(Selection::default(), true));
        let mut profile =
            profile((1..=sites).map(|n| site(n, &format!("\x1b[2J漢{}:{n} main:1", "f".repeat(90)))));
        profile.method.lost.events = lost;
        profile.method.capture.sampling = Some(Sampling::SampleBytes(512 << 10));
        state.ranking.update(profile);
        state
    }

    fn screen(state: &mut State, width: u16, height: u16) -> String {
        let mut terminal = ratatui::Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| draw(frame, state)).unwrap();
        terminal.backend().buffer().content().iter().map(|cell| cell.symbol()).collect()
    }

    #[test]
    fn losses_and_sampling_both_fit_in_80_columns() {
        let screen = screen(&mut state(1, 1_234_567), 80, 24);
        assert!(
            screen.contains("LOST 1,234,567 events") && screen.contains("sampled per 512.0 KiB"),
            "{screen}"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 48, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default()
        })]

        #[test]
        fn any_keys_at_any_size_draw_only_text(
            sites in 0..40u64,
            steps in prop::collection::vec((0..14usize, 0..130u16, 0..40u16), 1..16),
        ) {
            use KeyCode::*;
            let keys = [
                Up, Down, Left, Right, Home, End, PageDown, Enter, Esc, Backspace,
                Char('/'), Char('g'), Char('?'), Char('\u{9b}'),
            ];
            let mut state = state(sites, 0);
            for (key, width, height) in steps {
                if state.press(keys[key].into()) == Some(Action::Select) {
                    state.ranking.select();
                }
                prop_assert!(!screen(&mut state, width, height).contains(char::is_control));
            }
        }
    }
}
