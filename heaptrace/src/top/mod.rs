//! `heaptrace top`: the sites of a running trace, ranked in the terminal.

mod draw;
mod ranking;
mod state;
mod table;
mod terminal;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use heaptrace_os::own::pace::Pace;
use heaptrace_profile::{Baseline, GroupBy, Profile, Selection};
use heaptrace_report::{Format, ReportOptions};
use heaptrace_trace::tracer::{Detail, Tracer};
use ratatui::crossterm::event::Event;

use self::ranking::Ranking;
use self::state::{Action, State};
pub use self::terminal::check as check_terminal;
use crate::reports::output::Output;

/// Runs until the user quits. The terminal is given back then, or when the future is dropped.
/// `saved` gains the name of each file that the user saves.
pub async fn show(
    tracer: &Tracer,
    options: &ReportOptions,
    interval: Duration,
    saved: &mut Vec<PathBuf>,
) -> Result<()> {
    // The screen scrolls, so the options that cut a report short apply only to the one at the end.
    let selection = Selection {
        group_by: options.group_by.unwrap_or(GroupBy::Caller),
        max_entries: None,
        percentage: None,
        only_live: false,
        ..options.style().selection
    };
    let mut state = State::new(Ranking::new(selection, tracer.plan().mode.tracks_frees()));
    let mut screen = terminal::Screen::take()?;
    let mut events = terminal::events()?;

    let (mut pace, mut status) = (Pace::new(interval), tracer.status());
    let fetch = |wait| async move {
        tokio::time::sleep(wait).await;
        (Instant::now(), tracer.profile_with(options.min_age(), Detail::Totals).await)
    };
    // Rates over a shorter time would be noise.
    let mut next = Box::pin(fetch(interval.min(Duration::from_millis(500))));
    loop {
        screen.draw(|frame| draw::draw(frame, &mut state))?;
        tokio::select! {
            (started, profile) = &mut next, if !state.paused => {
                state.ranking.update(profile?);
                state.status = status.borrow_and_update().clone();
                pace.start_round(started);
                pace.charge(started.elapsed());
                next.set(fetch(pace.wait(Instant::now())));
            }
            event = events.recv() => {
                // All the keys that are waiting, so that fast typing filters only once.
                let waiting = std::iter::from_fn(|| events.try_recv().ok());
                let (was_paused, mut must_select) = (state.paused, false);
                for event in [event.context("cannot read from the terminal")?].into_iter().chain(waiting) {
                    let Event::Key(key) = event else { continue };
                    match state.press(key) {
                        Some(Action::Quit) => return Ok(()),
                        Some(Action::Clear) => screen.clear()?,
                        Some(Action::Select) => must_select = true,
                        Some(Action::Save) => state.message = Some(save(&state.ranking, saved)),
                        None => {}
                    }
                }
                if must_select {
                    state.ranking.select();
                }
                if was_paused && !state.paused {
                    next.set(fetch(pace.wait(Instant::now())));
                }
            }
        }
    }
}

/// Saves the figures that are on screen, and says how that went.
fn save(ranking: &Ranking, saved: &mut Vec<PathBuf>) -> Result<String, String> {
    if !ranking.has_figures() {
        return Err("There is nothing to save yet.".into());
    }
    let path = unused_name(ranking.latest());
    let (format, dump_file, wrappers) =
        (Some(Format::Json), Some(path.clone()), ranking.selection.wrappers.clone());
    Output::open(ReportOptions { format, dump_file, wrappers, ..ReportOptions::default() })
        .and_then(|mut output| output.report_against(ranking.latest(), Baseline::None))
        .map_err(|error| {
            let cause = error.root_cause().to_string();
            format!("Not saved: {}", cause.split(';').next().unwrap_or(&cause))
        })?;
    let message = format!("Saved {}; `heaptrace report` reads it.", path.display());
    saved.push(path);
    Ok(message)
}

fn unused_name(profile: &Profile) -> PathBuf {
    let whose = if let [only] = &profile.processes[..] { format!("-{}", only.pid) } else { String::new() };
    let mut names = (1u64..).map(|number| PathBuf::from(format!("heaptrace{whose}-{number}.json")));
    names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default()
}
