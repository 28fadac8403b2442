//! The saved profile. Its notes are there as data, and as sentences for programs that show them.

use std::io::{self, Write};

use heaptrace_profile::{Profile, SavedNote};
use serde::{Serialize, Serializer};

use crate::notes;

#[derive(Serialize)]
struct Saved<'a> {
    #[serde(flatten)]
    profile: &'a Profile,
    notes: Vec<String>,
    note_data: Vec<SavedNote>,
}

/// A profile's own `Serialize` leaves its notes out, since it cannot word them.
pub fn serialize<S: Serializer>(profile: &Profile, to: S) -> Result<S::Ok, S::Error> {
    let note_data = profile.notes.iter().map(notes::saved).collect();
    Saved { profile, notes: notes::sentences(profile), note_data }.serialize(to)
}

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut out = io::BufWriter::new(out);
    serialize(profile, &mut serde_json::Serializer::new(&mut out))?;
    out.write_all(b"\n")?;
    out.flush()
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::time::Duration;

    use heaptrace_profile::testing::{profile, site};
    use heaptrace_profile::{Fault, GapKind, Note, Severity};
    use serde_json::{Value, json};

    use super::*;
    use crate::summary::answer;

    fn saved(notes: Vec<Note>) -> Value {
        let mut out = Vec::new();
        write(&Profile { notes, ..profile([site(1, "keep:1")]) }, &mut out).unwrap();
        serde_json::from_slice(&out).unwrap()
    }

    fn read(saved: &Value) -> Profile {
        serde_json::from_str(&saved.to_string()).unwrap()
    }

    #[test]
    fn notes_come_back_as_data_and_the_gravest_is_the_answer() {
        let moved = Note::ProbeFault { fault: Fault::Moved, pid: 7, file: "/bin/db".into() };
        let notes = vec![Note::MappingsLost, Note::WasOff(Duration::from_secs(2)), moved, Note::More(None)];
        let notes = Note::gravest_first(notes);
        let json = saved(notes.clone());
        assert_eq!(read(&json).notes, notes);
        assert_eq!(json["note_data"][0]["code"], "probe_fault");
        assert_eq!(json["note_data"][0]["figures"], json!({"fault": "moved", "pid": 7, "file": "/bin/db"}));
        let gravest = json["notes"][0].as_str().unwrap();
        assert!(gravest.starts_with("Calls are missing") && gravest.contains("; --growth"), "{gravest}");
        assert_eq!(answer(&read(&json)), gravest);
    }

    #[test]
    fn only_a_note_that_limits_the_answer_follows_it() {
        let follows =
            |note: Note| answer(&read(&saved(vec![note.clone()]))).contains(&notes::sentence(&note));
        for note in [
            Note::RunningChildren(1),
            Note::ExitedUnchecked(2),
            Note::NotChecked { pid: 7, reason: "it was killed".into() },
            Note::PeakChanged(1, 2),
            Note::LibraryIgnored { program: "helper".into(), is_target: false },
        ] {
            assert!(follows(note.clone()), "{note:?}");
        }
        assert!(!follows(Note::MappingsLost) && !follows(Note::PythonPools));
        assert!(!follows(Note::LeftOut { reason: "its running child is not checked for leaks".into() }));
    }

    #[test]
    fn a_code_of_a_later_version_keeps_its_sentence_and_its_severity() {
        let mut json = saved(vec![Note::GateFull(3)]);
        json["note_data"][0]["code"] = "of_a_later_version".into();
        let again = saved(read(&json).notes);
        assert_eq!((&again["notes"], read(&again).notes[0].severity()), (&json["notes"], Severity::Wrong));
    }

    #[test]
    fn a_path_that_is_not_text_keeps_its_sentence() {
        let note = Note::Overwritten { file: OsStr::from_bytes(b"/lib\xff").into() };
        let text = Note::Text(notes::sentence(&note), Severity::Minor);
        assert_eq!(read(&saved(vec![note])).notes, [text]);
    }

    #[test]
    fn a_sentence_with_no_data_that_calls_the_figures_wrong_is_the_answer() {
        let (mut json, said) =
            (saved(Vec::new()), "Calls are missing, so these figures are wrong: a probe is gone.");
        json["notes"] = json!([said]);
        assert_eq!(answer(&read(&json)), said);
    }

    #[test]
    fn a_sentence_with_no_data_is_shown_and_leaves_doubt() {
        let mut json = saved(vec![Note::MappingsLost]);
        json["notes"] = json!(["Anything."]);
        let profile = read(&json);
        assert_eq!(profile.notes, [Note::Text("Anything.".into(), Severity::Unknown)]);
        assert!(answer(&profile).ends_with(" Anything."));
        assert_eq!(profile.all_gaps(), [GapKind::Unclassified.into()]);
    }
}
