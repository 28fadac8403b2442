//! What the user has chosen, and what each key does.

use heaptrace_profile::GroupBy;
use heaptrace_trace::tracer::Status;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::ranking::Ranking;

pub const KEYS: [(&str, &str); 9] = [
    ("↑ ↓ j k", "choose a site; PgUp, PgDn, Home and End go further"),
    ("← → < >", "sort by another column"),
    ("Enter", "show the whole stack"),
    ("/", "keep the stacks whose functions contain a text; Esc clears it"),
    ("g", "one row for each caller, or for each stack"),
    ("p Space", "hold the screen still; the trace goes on"),
    ("s", "save every stack to a new JSON file, for `heaptrace report`"),
    ("Ctrl-L", "draw the screen again"),
    ("q Ctrl-C", "end the trace and write the report"),
];

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Sites,
    Filter,
    Stack,
    Help,
}

/// What a key asks for that takes time or touches the system.
#[derive(PartialEq, Eq)]
pub enum Action {
    Select,
    Save,
    Clear,
    Quit,
}

pub struct State {
    pub ranking: Ranking,
    pub status: Status,
    pub mode: Mode,
    pub paused: bool,
    /// Shown in place of the keys, until the next one is pressed.
    pub message: Option<Result<String, String>>,
    /// The first row of the table, and the first line of a page of text. Drawing keeps both in range.
    pub first_row: usize,
    pub first_line: usize,
    /// The rows that fitted at the last drawing.
    pub page: usize,
}

impl State {
    pub fn new(ranking: Ranking) -> Self {
        let (status, mode, paused, message, first_row, first_line, page) = Default::default();
        Self { ranking, status, mode, paused, message, first_row, first_line, page }
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Action> {
        self.message = None;
        let (page, selection) = (self.page.max(1) as isize, &mut self.ranking.selection);
        match (self.mode, key.code) {
            (_, code) if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return match code {
                    KeyCode::Char('c') => Some(Action::Quit),
                    KeyCode::Char('l') => Some(Action::Clear),
                    // Some terminals send this for Backspace.
                    KeyCode::Char('h') => self.press(KeyCode::Backspace.into()),
                    _ => None,
                };
            }
            (Mode::Filter, KeyCode::Char(c)) => {
                selection.filter.get_or_insert_default().push(c);
                return Some(Action::Select);
            }
            (Mode::Filter, KeyCode::Backspace) => {
                selection.filter.as_mut().and_then(String::pop);
                selection.filter.take_if(|text| text.is_empty());
                return Some(Action::Select);
            }
            (Mode::Filter | Mode::Sites, KeyCode::Esc) => {
                self.mode = Mode::Sites;
                return selection.filter.take().map(|_| Action::Select);
            }
            (Mode::Sites, KeyCode::Enter) => {
                self.ranking.move_cursor(0);
                self.open(Mode::Stack);
            }
            (_, KeyCode::Enter | KeyCode::Esc) | (Mode::Help, KeyCode::Char('?')) => self.mode = Mode::Sites,
            (_, KeyCode::Char('q')) => return Some(Action::Quit),
            (_, KeyCode::Char('s')) => return Some(Action::Save),
            (_, KeyCode::Char('p' | ' ')) => self.paused = !self.paused,
            (_, KeyCode::Char('?' | 'h') | KeyCode::F(1)) => self.open(Mode::Help),
            (_, KeyCode::Char('/')) => self.mode = Mode::Filter,
            (Mode::Sites, KeyCode::Char('g')) => {
                let by_caller = selection.group_by == GroupBy::Caller;
                selection.group_by = if by_caller { GroupBy::Stack } else { GroupBy::Caller };
                return Some(Action::Select);
            }
            (Mode::Sites, KeyCode::Left | KeyCode::Char('<')) => self.ranking.sort_by_next(-1),
            (Mode::Sites, KeyCode::Right | KeyCode::Char('>')) => self.ranking.sort_by_next(1),
            (_, KeyCode::Up | KeyCode::Char('k')) => self.scroll(-1),
            (_, KeyCode::Down | KeyCode::Char('j')) => self.scroll(1),
            (_, KeyCode::PageUp) => self.scroll(-page),
            (_, KeyCode::PageDown) => self.scroll(page),
            (_, KeyCode::Home) => self.scroll(isize::MIN),
            (_, KeyCode::End) => self.scroll(isize::MAX),
            _ => {}
        }
        None
    }

    fn open(&mut self, mode: Mode) {
        (self.mode, self.first_line) = (mode, 0);
    }

    fn scroll(&mut self, step: isize) {
        match self.mode {
            Mode::Sites | Mode::Filter => self.ranking.move_cursor(step),
            Mode::Stack | Mode::Help => self.first_line = self.first_line.saturating_add_signed(step),
        }
    }
}
