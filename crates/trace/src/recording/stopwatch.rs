//! When a trace was on.

#[derive(Default)]
pub struct Stopwatch {
    pub(super) started_unix_ms: u64,
    pub(super) on_since_ns: u64,
    pub(super) paused_since_ns: Option<u64>,
    /// The pauses that have ended.
    paused_ns: u64,
    stopped_ns: Option<u64>,
}

impl Stopwatch {
    pub(super) fn start(&mut self, now_ns: u64, unix_ms: u64) {
        (self.started_unix_ms, self.on_since_ns, self.paused_ns) = (unix_ms, now_ns, 0);
        self.paused_since_ns = self.paused_since_ns.map(|_| now_ns);
    }

    pub fn pause(&mut self, now_ns: u64) {
        self.paused_since_ns.get_or_insert(now_ns);
    }

    pub fn resume(&mut self, now_ns: u64) {
        if let Some(since_ns) = self.paused_since_ns.take() {
            self.on_since_ns = now_ns;
            self.paused_ns += now_ns - since_ns;
        }
    }

    pub fn stop(&mut self, now_ns: u64) {
        self.stopped_ns.get_or_insert(now_ns);
    }

    pub fn is_paused(&self) -> bool {
        self.paused_since_ns.is_some()
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped_ns.is_some()
    }

    pub(super) fn was_paused(&self) -> bool {
        self.paused_ns > 0 || self.is_paused()
    }

    /// Now, or when the trace stopped.
    pub(super) fn end(&self, now_ns: u64) -> u64 {
        self.stopped_ns.unwrap_or(now_ns)
    }

    pub(super) fn time_off_ns(&self, now_ns: u64) -> u64 {
        self.paused_ns + self.paused_since_ns.map_or(0, |since| self.end(now_ns).saturating_sub(since))
    }
}
