//! Answers requests about one trace, until it is told to stop or its socket is gone.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use heaptrace_profile::{Baseline, Profile};
use heaptrace_report::ReportOptions;
use heaptrace_trace::tracer::{Detail, End, Tracer};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, mpsc};

use super::directory::{Claim, already_traced, not_yours};
use super::{GREETING, Reply, Request, State, Summary};

const LONGEST_REQUEST: u64 = 1 << 20;
const SOCKET_CHECK_EVERY: Duration = Duration::from_secs(1);

pub struct Daemon {
    pub tracer: Tracer,
    pub pid: u32,
    pub owner: u32,
    pub description: String,
    pub options: serde_json::Value,
    pub listen: Option<SocketAddr>,
    /// All of the last dump that a client wrote out.
    pub previous: Mutex<Option<Arc<Profile>>>,
}

impl Daemon {
    /// Each client has a task of its own, so that one which stalls holds up no other.
    pub async fn run(
        self,
        (claim, listener): (Claim, std::os::unix::net::UnixListener),
        interrupted: impl Future<Output = ()>,
    ) -> Result<()> {
        listener.set_nonblocking(true)?;
        let (listener, daemon) = (UnixListener::from_std(listener)?, Arc::new(self));
        tokio::spawn(daemon.clone().await_end());
        let (stops, mut stop_requests) = mpsc::unbounded_channel();
        let mut interrupted = pin!(interrupted);
        let mut socket_checks = tokio::time::interval(SOCKET_CHECK_EVERY);
        let stopper = loop {
            tokio::select! {
                // Nobody could stop the trace any more.
                _ = socket_checks.tick() => if claim.is_lost() { break None },
                () = &mut interrupted => break None,
                stopper = stop_requests.recv() => break stopper,
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => drop(tokio::spawn(daemon.clone().serve(stream, stops.clone()))),
                    // Out of descriptors, most likely.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
            }
        };
        drop(claim);
        drop(listener);
        let summary = daemon.summary().await;
        let closed = daemon.tracer.close().await;
        if let Some(mut stream) = stopper {
            send(&mut stream, summary.map(Reply::Done)).await?;
            // The kernel closes it as the daemon exits, which is what `stop` waits for.
            std::mem::forget(stream);
        }
        closed
    }

    /// Takes the probes out, and names the frames before their files can change.
    async fn await_end(self: Arc<Self>) -> Result<()> {
        self.tracer.ended().await;
        self.tracer.close().await?;
        self.tracer.profile_with(Duration::ZERO, Detail::Totals).await.map(drop)
    }

    async fn serve(
        self: Arc<Self>,
        mut stream: UnixStream,
        stops: mpsc::UnboundedSender<UnixStream>,
    ) -> Result<()> {
        stream.write_all(GREETING).await?;
        let done = match self.receive(&mut stream).await {
            Ok(Request::Stop) => return Ok(stops.send(stream)?),
            Ok(Request::Dump(options)) => match self.dump(options).await {
                Ok((whole, shown)) => {
                    send(&mut stream, Ok(Reply::Report(shown.into()))).await?;
                    stream.read_u8().await?;
                    *self.previous.lock().await = Some(whole);
                    return Ok(());
                }
                Err(error) => Err(error),
            },
            Ok(request) => self.switch(request).await,
            Err(error) => Err(error),
        };
        send(&mut stream, done.map(Reply::Done)).await
    }

    async fn receive(&self, stream: &mut UnixStream) -> Result<Request> {
        ensure!([0, self.owner].contains(&stream.peer_cred()?.uid()), "{}; use sudo", not_yours(self.pid));
        let mut line = Vec::new();
        BufReader::new(stream.take(LONGEST_REQUEST)).read_until(b'\n', &mut line).await?;
        serde_json::from_slice(&line)
            .context("the daemon does not know this request; use the heaptrace that started it")
    }

    async fn switch(&self, request: Request) -> Result<Box<Summary>> {
        let (pid, before) = (self.pid, self.summary().await?);
        match (request, before.state) {
            (Request::Off, _) => self.tracer.pause().await?,
            (Request::On(_), State::On) => bail!(already_traced(pid)),
            (Request::On(options), State::Off) => {
                ensure!(
                    options.is_none_or(|options| options == self.options),
                    "the trace of process {pid} has other options; give none to go on with it, \
                     or add --force to drop its figures and start again"
                );
                self.tracer.resume().await?;
            }
            (Request::Reset, State::On | State::Off) => self.tracer.reset().await?,
            (Request::On(_) | Request::Reset, _) => bail!(
                "the trace of process {pid} has ended; `dump` gives its report, \
                 and `stop` or `on --force` drops it"
            ),
            _ => return Ok(before),
        }
        self.summary().await
    }

    /// The whole profile, and what the report shows of it.
    async fn dump(&self, options: ReportOptions) -> Result<(Arc<Profile>, Profile)> {
        let min_age = options.min_age();
        ensure!(
            min_age.is_zero() || self.tracer.plan().mode.tracks_frees(),
            "--min-age is about live blocks, so it needs a trace that was started with --track-free"
        );
        let whole = Arc::new(self.tracer.profile_with(min_age, Detail::Totals).await?);
        // A reset starts the clock again.
        let previous = (self.previous.lock().await.clone()).filter(|previous| {
            previous.method.capture.started_unix_ms == whole.method.capture.started_unix_ms
        });
        let select = move || {
            let alike = previous
                .as_deref()
                .filter(|it| it.method.capture.min_age_ms == whole.method.capture.min_age_ms);
            let mut shown = options.style().select(&whole, alike.map_or(Baseline::None, Baseline::Previous));
            if previous.is_some() && alike.is_none() {
                shown.notes.push(heaptrace_profile::Note::PreviousHadOtherAge);
            }
            (whole, shown)
        };
        Ok(tokio::task::spawn_blocking(select).await?)
    }

    async fn summary(&self) -> Result<Box<Summary>> {
        let status = self.tracer.current_status().await?;
        let state = match status.ended {
            Some(End::TargetsExited) => State::Exited,
            Some(_) => State::Ended,
            None if status.paused => State::Off,
            None => State::On,
        };
        Ok(Box::new(Summary {
            pid: self.pid,
            name: self.tracer.targets().first().map(|target| target.name.clone()).unwrap_or_default(),
            state,
            daemon_pid: std::process::id(),
            owner_uid: self.owner,
            description: self.description.clone(),
            options: self.options.clone(),
            listen: self.listen,
            duration_ms: status.elapsed.as_millis() as u64,
            estimated: self.tracer.plan().mode.sampling().is_some(),
            totals: status.totals,
            lost_events: status.lost_events,
            overhead_percent: status.overhead_percent,
            notes: status.notes.iter().map(heaptrace_report::notes::sentence).collect(),
        }))
    }
}

async fn send(stream: &mut UnixStream, reply: Result<Reply>) -> Result<()> {
    let mut line = serde_json::to_vec(&reply.unwrap_or_else(|error| Reply::Refused(format!("{error:#}"))))?;
    line.push(b'\n');
    Ok(stream.write_all(&line).await?)
}
