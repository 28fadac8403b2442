//! The figures on screen: the latest profile, ranked, with each site's recent rates.

use std::sync::Arc;

use heaptrace_profile::{Baseline, Change, GroupBy, Metric, Profile, Selection, Site};

/// Rates are measured over at least this long, and about twice as long at most.
const WINDOW_MS: u64 = 5000;

/// A figure that sites can be sorted by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    Amount(Metric),
    /// The change in a second.
    Rate(Metric),
}

pub struct Ranking {
    pub selection: Selection,
    pub sorted_by: Column,
    /// `latest` after `selection`, in the order of `sorted_by`.
    pub shown: Profile,
    latest: Arc<Profile>,
    /// Rates are measured from the first, and the second is to take its place.
    marks: [Arc<Profile>; 2],
    cursor: usize,
    /// The user chose a site, so the cursor stays with it when its rank changes.
    follows_site: bool,
}

impl Ranking {
    pub fn new(selection: Selection, tracked_frees: bool) -> Self {
        let start = Arc::new(Profile::new(tracked_frees));
        Self {
            sorted_by: Column::Amount(Metric::new(tracked_frees, selection.sort_by_count)),
            selection,
            shown: Profile::clone(&start),
            marks: [start.clone(), start.clone()],
            latest: start,
            cursor: 0,
            follows_site: false,
        }
    }

    /// Every stack, whatever is filtered or grouped.
    pub fn latest(&self) -> &Profile {
        &self.latest
    }

    pub fn has_figures(&self) -> bool {
        self.latest.format_version != 0
    }

    pub fn columns(&self) -> &'static [Column] {
        use Column::{Amount, Rate};
        use Metric::{AllocBytes, AllocCount, LiveBytes, LiveCount};
        if self.latest.method.tracked_frees {
            &[Amount(LiveBytes), Rate(LiveBytes), Amount(LiveCount), Rate(AllocCount), Amount(AllocBytes)]
        } else {
            &[Amount(AllocBytes), Rate(AllocBytes), Amount(AllocCount), Rate(AllocCount)]
        }
    }

    pub fn update(&mut self, profile: Profile) {
        self.latest = Arc::new(profile);
        if self.latest.method.capture.duration_ms >= self.marks[1].method.capture.duration_ms + WINDOW_MS {
            self.marks.swap(0, 1);
            self.marks[1] = self.latest.clone();
        }
        self.select();
    }

    /// Call it after changing `selection`.
    pub fn select(&mut self) {
        let chosen = self.chosen();
        self.shown = self.selection.select_across_processes(&self.latest, Baseline::Previous(&self.marks[0]));
        self.sort(chosen);
    }

    /// Sorts by the column that many places to the right, and returns to the top.
    pub fn sort_by_next(&mut self, step: isize) {
        let columns = self.columns();
        let at = columns.iter().position(|column| *column == self.sorted_by).unwrap_or(0);
        self.sorted_by = columns[(at as isize + step).rem_euclid(columns.len() as isize) as usize];
        self.sort(None);
    }

    fn chosen(&self) -> Option<Site> {
        self.selected().filter(|_| self.follows_site).cloned()
    }

    fn sort(&mut self, chosen: Option<Site>) {
        let (column, group_by) = (self.sorted_by, self.selection.group_by);
        self.shown.sites.sort_by_cached_key(|site| match column {
            Column::Amount(metric) => -i128::from(site.totals.get(metric)),
            Column::Rate(metric) => -i128::from(site.change.unwrap_or_default().get(metric)),
        });
        let found = chosen
            .and_then(|chosen| self.shown.sites.iter().position(|site| is_same(site, &chosen, group_by)));
        (self.cursor, self.follows_site) = (found.unwrap_or(0), found.is_some());
    }

    pub fn cursor(&self) -> usize {
        self.cursor
    }

    /// A move that ends above the first row stays with whichever site ranks first.
    pub fn move_cursor(&mut self, step: isize) {
        self.follows_site = self.cursor.checked_add_signed(step).is_some();
        self.cursor = self.cursor.saturating_add_signed(step).min(self.shown.sites.len().saturating_sub(1));
    }

    pub fn selected(&self) -> Option<&Site> {
        self.shown.sites.get(self.cursor)
    }

    pub fn per_second(&self, change: Option<Change>, metric: Metric) -> f64 {
        let window_ms =
            self.latest.method.capture.duration_ms.saturating_sub(self.marks[0].method.capture.duration_ms);
        change.unwrap_or_default().get(metric) as f64 * 1000.0 / window_ms.max(1) as f64
    }
}

fn is_same(a: &Site, b: &Site, group_by: GroupBy) -> bool {
    let [ours, theirs] = [a, b].map(|site| site.caller_frame().map(|frame| frame.place()));
    let has = |site: &Site, pid| site.pid == pid || site.by_process.iter().any(|share| share.pid == pid);
    has(a, b.pid) && if group_by == GroupBy::Caller { ours == theirs } else { a.frames == b.frames }
}

#[cfg(test)]
mod tests {
    use heaptrace_profile::testing::{profile, site};

    use super::*;

    /// A cache that is full after two seconds, and a leak of 1,000 bytes a second.
    fn advance(ranking: &mut Ranking, seconds: std::ops::RangeInclusive<u64>) {
        for second in seconds {
            let mut now = profile([site(second.min(2) * 100, "cache:1"), site(second * 10, "leak:2")]);
            now.method.capture.duration_ms = second * 1000;
            ranking.update(now);
        }
    }

    fn selected(ranking: &Ranking) -> (usize, String, f64) {
        let site = ranking.selected().unwrap();
        (ranking.cursor(), site.frames[0].label().into(), ranking.per_second(site.change, Metric::LiveBytes))
    }

    #[test]
    fn rates_are_recent_and_can_be_sorted_by() {
        let mut ranking = Ranking::new(Selection::default(), true);
        advance(&mut ranking, 1..=2);
        assert_eq!(selected(&ranking), (0, "cache".into(), 10_000.0));
        advance(&mut ranking, 3..=12);
        assert_eq!(selected(&ranking), (0, "cache".into(), 0.0));
        ranking.sort_by_next(1);
        assert_eq!(selected(&ranking), (0, "leak".into(), 1000.0));
    }

    #[test]
    fn workers_share_a_row_and_another_program_does_not() {
        let mut now = profile([7, 8, 9].map(|pid| Site { pid, ..site(pid.into(), "leak:2") }));
        let process = |(pid, name): (u32, &str)| heaptrace_profile::Process {
            pid,
            name: name.into(),
            ..Default::default()
        };
        now.processes = [(7, "app"), (8, "app"), (9, "other")].map(process).into();
        let mut ranking = Ranking::new(Selection { group_by: GroupBy::Caller, ..Selection::default() }, true);
        ranking.update(now);
        let row = |site: &Site| (site.totals.live_count, site.by_process.iter().map(|it| it.pid).collect());
        let rows: Vec<(_, Vec<u32>)> = ranking.shown.sites.iter().map(row).collect();
        assert_eq!(rows, [(Some(15), vec![8, 7]), (Some(9), vec![])]);
    }

    #[test]
    fn the_cursor_stays_with_a_site_that_was_chosen() {
        let mut ranking = Ranking::new(Selection::default(), true);
        ranking.move_cursor(1);
        advance(&mut ranking, 1..=2);
        ranking.move_cursor(isize::MAX);
        advance(&mut ranking, 3..=30);
        assert_eq!(selected(&ranking), (0, "leak".into(), 1000.0));
        ranking.move_cursor(1);
        advance(&mut ranking, 31..=31);
        assert_eq!(selected(&ranking), (1, "cache".into(), 0.0));
    }
}
