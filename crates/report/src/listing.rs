//! A titled list of figures, each with what it stands for, for text and for the page.

#[derive(Default)]
pub(crate) struct Listing {
    pub title: String,
    /// A sentence for a reader who does not know the title's term. Text has no room for it.
    pub about: &'static str,
    /// Its figures are counts, and not sizes.
    pub is_of_counts: bool,
    pub entries: Vec<Entry>,
    /// The sentences under it.
    pub remarks: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Entry {
    pub figure: String,
    pub change: Option<String>,
    pub what: String,
    /// A second line.
    pub detail: Option<String>,
}

impl Entry {
    pub fn new(figure: String, what: &str) -> Self {
        Self { figure, what: what.into(), ..Self::default() }
    }
}

impl Listing {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.remarks.is_empty()
    }

    /// All that follows the title.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for Entry { figure, change, what, detail } in &self.entries {
            let (change, indent) = match change {
                Some(change) if self.is_of_counts => (format!(" ({change})"), 16),
                Some(change) => (format!("{change:>13}"), 29),
                None => (String::new(), 16),
            };
            lines.push(format!("{figure:>12}{change}  {what}"));
            lines.extend(detail.as_ref().map(|detail| format!("{:indent$}{detail}", "")));
        }
        lines.extend(self.remarks.iter().map(|remark| format!("  {remark}")));
        lines
    }
}
