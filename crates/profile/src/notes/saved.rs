//! A note as profiles and logs hold it.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Note, Severity};

/// With its sentence and its severity, which serve a reader that does not know the code.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedNote {
    code: Option<String>,
    figures: Value,
    severity: Severity,
    pub text: String,
}

impl SavedNote {
    /// A note that has no code, or a path that JSON cannot hold, keeps its sentence and its severity.
    pub fn new(note: &Note, text: String) -> Self {
        let data = serde_json::to_value(note).and_then(serde_json::from_value).unwrap_or_default();
        Self { severity: note.severity(), text, ..data }
    }

    /// Before notes had data, a label at the start of the sentence was all that marked the gravest.
    pub fn of_text(text: String) -> Self {
        let is_wrong = text.starts_with("Calls are missing, so these figures are wrong");
        Self { text, severity: if is_wrong { Severity::Wrong } else { Severity::Unknown }, ..Self::default() }
    }

    pub fn into_note(self) -> Note {
        serde_json::from_value(json!({ "code": self.code, "figures": self.figures }))
            .unwrap_or(Note::Text(self.text, self.severity))
    }

    /// A script may have added sentences or taken some out, so the list of sentences says which notes there are.
    pub(crate) fn join(sentences: Vec<String>, data: Vec<Self>) -> Vec<Note> {
        let known: HashMap<_, _> = data.into_iter().map(|it| (it.text.clone(), it.into_note())).collect();
        let note = |text| known.get(&text).cloned().unwrap_or_else(|| Self::of_text(text).into_note());
        sentences.into_iter().map(note).collect()
    }
}
