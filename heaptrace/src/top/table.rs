//! Draws the ranked sites.

use heaptrace_profile::frame::file_name;
use heaptrace_profile::measure::Measure;
use heaptrace_profile::text::printable;
use heaptrace_profile::units::{bytes, count};
use heaptrace_profile::{Change, GroupBy, Metric, Site};
use heaptrace_report::summary::{self, share};
use heaptrace_report::text::sparkline;
use heaptrace_report::words::shorten;
use ratatui::Frame;
use ratatui::layout::{Constraint, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Row, Table};

use super::ranking::{Column, Ranking};
use super::state::State;

/// Columns are left out until the callers have this much room.
const NAME_WIDTH: u16 = 28;
const HISTORY_WIDTH: u16 = 12;

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Figure(Column),
    Pid,
    Share,
    History,
}

impl Field {
    fn title_and_width(self, measure: Measure) -> (&'static str, u16) {
        let (live, allocated, events, event_rate) = match measure {
            Measure::Blocks => ("BLOCKS", "ALLOCATED", "CALLS", "CALLS/s"),
            Measure::AddressSpace => ("REGIONS", "MAPPED", "CALLS", "CALLS/s"),
            Measure::Pages => ("RANGES", "TOUCHED", "FAULTS", "FAULTS/s"),
        };
        match self {
            Self::Figure(Column::Amount(Metric::LiveBytes)) => ("LIVE", 11),
            Self::Figure(Column::Amount(Metric::LiveCount)) => (live, 8),
            Self::Figure(Column::Amount(Metric::AllocBytes)) => (allocated, 11),
            Self::Figure(Column::Amount(Metric::AllocCount)) => (events, 8),
            Self::Figure(Column::Rate(Metric::LiveBytes | Metric::LiveCount)) => ("GROWTH", 13),
            Self::Figure(Column::Rate(Metric::AllocBytes)) => ("RATE", 13),
            Self::Figure(Column::Rate(Metric::AllocCount)) => (event_rate, 8),
            Self::Pid => ("PID", 7),
            Self::Share => ("SHARE", 5),
            Self::History => ("HISTORY", HISTORY_WIDTH),
        }
    }

    fn cell(self, ranking: &Ranking, site: &Site) -> Span<'static> {
        let about = if ranking.shown.method.capture.sampling.is_some() { "~" } else { "" };
        match self {
            Self::Figure(Column::Amount(metric)) => match site.totals.get(metric) {
                0 => "0".dim(),
                value if metric.is_count() => format!("{about}{}", short_count(value as f64)).into(),
                value => format!("{about}{}", bytes(value)).into(),
            },
            Self::Figure(Column::Rate(metric)) => rate(ranking, site.change, metric),
            Self::Pid if !site.by_process.is_empty() => format!("×{}", site.by_process.len()).into(),
            Self::Pid => site.pid.to_string().into(),
            Self::Share => {
                let metric = Metric::new(ranking.shown.method.tracked_frees, false);
                share(site.totals.get(metric), ranking.shown.totals.get(metric)).into()
            }
            // Full blocks would run into the row above.
            Self::History => sparkline(&site.history, HISTORY_WIDTH.into()).replace('█', "▇").cyan(),
        }
    }
}

/// A recent change in a second. Live memory is red when it grows, and green when it shrinks.
pub fn rate(ranking: &Ranking, change: Option<Change>, metric: Metric) -> Span<'static> {
    match ranking.per_second(change, metric) {
        0.0 => "0".dim(),
        calls if metric.is_count() => short_count(calls).into(),
        bytes if !metric.is_live() => summary::rate(bytes).into(),
        bytes @ 0.0.. => format!("+{}", summary::rate(bytes)).red(),
        bytes => format!("-{}", summary::rate(-bytes)).green(),
    }
}

/// At most seven characters.
fn short_count(value: f64) -> String {
    match value {
        ..1.0 => "<1".into(),
        ..999_999.5 => count(value.round() as u64),
        ..1e9 => format!("{:.1}M", value / 1e6),
        ..1e12 => format!("{:.1}G", value / 1e9),
        _ => format!("{value:.1e}"),
    }
}

/// The fields that fit, from left to right. The one that is sorted by always stays.
fn fields(ranking: &Ranking, width: u16) -> Vec<Field> {
    let mut fields: Vec<Field> = ranking.columns().iter().map(|column| Field::Figure(*column)).collect();
    fields.insert(1, Field::Share);
    fields.extend(ranking.shown.history.is_some().then_some(Field::History));
    let has_pid = ranking.shown.processes.len() > 1;
    let room = width.saturating_sub(NAME_WIDTH + if has_pid { 8 } else { 0 });
    while fields.iter().map(|field| field.title_and_width(Measure::Blocks).1 + 1).sum::<u16>() > room {
        let Some(last) = fields.iter().rposition(|field| *field != Field::Figure(ranking.sorted_by)) else {
            break;
        };
        fields.remove(last);
    }
    fields.extend(has_pid.then_some(Field::Pid));
    fields
}

pub fn draw(frame: &mut Frame, area: Rect, state: &mut State) {
    let (ranking, cursor) = (&state.ranking, state.ranking.cursor());
    let (sites, measure) = (&ranking.shown.sites, ranking.shown.measure());
    state.page = usize::from(area.height.saturating_sub(1)).max(1);
    let last_page = sites.len().saturating_sub(state.page);
    state.first_row = state.first_row.min(last_page).clamp(cursor.saturating_sub(state.page - 1), cursor);

    let fields = fields(ranking, area.width);
    let titles = fields.iter().map(|field| {
        let (title, _) = field.title_and_width(measure);
        let is_sorted = *field == Field::Figure(ranking.sorted_by);
        Line::from(if is_sorted { format!("▼{title}").cyan() } else { title.into() }).right_aligned()
    });
    let grouping = if ranking.selection.group_by == GroupBy::Caller { " CALLER" } else { " STACK" };
    let header = Row::new(titles.chain([grouping.into()])).bold();

    // Only the rows in view are built, however many sites there are.
    let rows = sites.iter().enumerate().skip(state.first_row).take(state.page).map(|(index, site)| {
        let cells = fields.iter().map(|field| Line::from(field.cell(ranking, site)).right_aligned());
        let mut cells: Vec<Line> = cells.chain([name(ranking, site)]).collect();
        if index != cursor {
            return Row::new(cells);
        }
        for (at, cell) in cells.iter_mut().enumerate() {
            // A reversed history would read upside down.
            let is_history = fields.get(at) == Some(&Field::History);
            let style = if is_history { Style::new().cyan().not_reversed() } else { Style::new() };
            cell.spans.iter_mut().for_each(|span| span.style = style);
        }
        Row::new(cells).reversed()
    });
    let widths = fields.iter().map(|field| Constraint::Length(field.title_and_width(measure).1));
    frame.render_widget(Table::new(rows, widths.chain([Constraint::Fill(1)])).header(header), area);
}

/// Stacks that share a caller are told apart by the frames above it.
fn name(ranking: &Ranking, site: &Site) -> Line<'static> {
    let frame = site.caller_frame();
    let label = frame.map_or("unknown".into(), |frame| frame.label());
    let mut name = Line::from(format!(" {}", printable(&shorten(&label))));
    if ranking.selection.group_by == GroupBy::Caller {
        let place = frame.and_then(|frame| match frame.source() {
            Some(source) => Some(format!("  {}", printable(file_name(&source)))),
            None => frame.function.as_ref().and(frame.function_offset).map(|offset| format!("+{offset:#x}")),
        });
        name.extend(place.map(Stylize::dim));
    } else {
        for frame in site.frames.iter().skip(site.caller + 1).filter(|frame| !frame.is_machinery()).take(8) {
            name.push_span(format!(" ‹ {}", printable(&shorten(&frame.label()))).dim());
        }
    }
    name
}
