//! What the fuzz targets share.

use heaptrace::census::objects::Reading;
use heaptrace::census::words::{Window, Words};
use heaptrace::census::{Names, Progress};
use heaptrace::memory::core::{Core, Input, Search};

/// Does to `bytes` what `objects` does, and with `scan` what that does too.
pub fn examine(bytes: &[u8], scan: bool) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let Ok(core) = Core::new(Input::open_raw(file.path(), None).unwrap(), Search::default()) else { return };
    let progress = Progress::default();
    if scan {
        let words = Words::of_core(&core, Window::default());
        let ranking = words.rank(None, 10, &progress).unwrap();
        assert_eq!(ranking.total, words.count());
        Names::new(&core).describe(&Vec::from_iter(ranking.top.iter().map(|(word, _)| *word)));
    }
    if let Ok(reading) = Reading::take(&core, &progress) {
        let census = reading.census(&core, &progress);
        assert!(census.totals.unreachable_count + census.totals.interior_count <= census.totals.count);
        census.write_text(usize::MAX, &mut std::io::sink()).unwrap();
    }
}
