//! The frames and strings that the page's rows refer to, each given once.

use std::sync::Arc;

use foldhash::HashMap;
use heaptrace_profile::Frame;
use heaptrace_profile::text::printable;
use serde::Serialize;

use crate::words::shorten;

/// Characters kept of any one name, path or sentence.
const LONGEST: usize = 1000;

pub fn text(whole: &str) -> String {
    match whole.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}…", printable(&whole[..end])),
        None => printable(whole).into(),
    }
}

/// A sentence that stays readable: a very long name in it loses its middle.
pub fn sentence(whole: &str) -> String {
    const ENDS: usize = 60;
    let shorten = |word: &str| {
        let (head, tail) = (word.char_indices().nth(ENDS), word.char_indices().nth_back(ENDS - 1));
        match head.zip(tail) {
            Some(((head, _), (tail, _))) if tail > head + ENDS => {
                format!("{}…{}", &word[..head], &word[tail..])
            }
            _ => word.into(),
        }
    };
    text(&whole.split(' ').map(shorten).collect::<Vec<_>>().join(" "))
}

/// All that the page shows of a frame: short name, whole name, source, offset, module, and the language if it is a runtime's.
pub fn parts(frame: &Frame) -> [String; 6] {
    let (label, source) = (frame.label(), frame.source().unwrap_or_default());
    let offset = frame.function_offset.filter(|_| !frame.inlined);
    let offset = offset.map(|at| format!("+{at:#x}")).unwrap_or_default();
    let module = match (frame.module_name(), &frame.build_id) {
        (Some(module), Some(id)) if frame.function.is_none() => format!("{module}, build id {id}"),
        (Some(module), _) if frame.inlined => format!("{module}, inlined"),
        (module, _) => frame.runtime().or(module).unwrap_or_default().into(),
    };
    let language = frame.language().map(|language| format!("{language:?}")).unwrap_or_default();
    [shorten(&label).into(), label.to_string(), source, offset, module, language]
}

#[derive(Default, Serialize)]
pub struct Names {
    /// Their [`parts`], as indexes into `strings`. Frames that look the same are one.
    frames: Vec<[u32; 6]>,
    strings: Vec<String>,
    #[serde(skip)]
    frame_numbers: HashMap<Arc<Frame>, u32>,
    #[serde(skip)]
    entry_numbers: HashMap<[u32; 6], u32>,
    #[serde(skip)]
    string_numbers: HashMap<String, u32>,
    /// About the size of their JSON.
    #[serde(skip)]
    pub bytes: usize,
}

impl Names {
    pub fn frame(&mut self, frame: &Arc<Frame>) -> u32 {
        if let Some(number) = self.frame_numbers.get(frame) {
            return *number;
        }
        let entry = parts(frame).map(|it| self.string(&it));
        let number = *self.entry_numbers.entry(entry).or_insert_with(|| {
            self.bytes += json_size(&entry);
            self.frames.push(entry);
            self.frames.len() as u32 - 1
        });
        *self.frame_numbers.entry(frame.clone()).or_insert(number)
    }

    pub fn string(&mut self, whole: &str) -> u32 {
        *self.string_numbers.entry(text(whole)).or_insert_with_key(|text| {
            self.bytes += json_size(text) + text.matches('<').count() * "u003c".len();
            self.strings.push(text.clone());
            self.strings.len() as u32 - 1
        })
    }
}

pub fn json_size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len() + 1)
}
