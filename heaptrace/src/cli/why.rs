//! `heaptrace why`: why is this service's memory large, or growing?

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use heaptrace_profile::GapKind;
use heaptrace_profile::units::{self, parse_period};
use heaptrace_report::{Format, services};

use super::exit_status;
use crate::args::pids::{self, PidList, TakesPids};
use crate::args::refuse_if;
use crate::args::report::ReportArgs;
use crate::args::target::Target;
use crate::diagnose::{Follower, Host, Variables};
use crate::holders::read_base;
use crate::reports::output::Output;
use crate::serve::gauges::{Gauges, SharedPage};
use crate::serve::{Listener, Server, parse_address};
use crate::session::block_on;
use crate::session::signals::Signals;
use crate::{progress, say};

const WATCH: Duration = Duration::from_secs(30);
const RANKING: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  heaptrace why                          which service of this host to examine
  heaptrace why 1234                     the kind of memory, the variable and the code
  heaptrace why nginx                    the same for a program, a unit or a container
  heaptrace why --unit shop --duration 12h -o why.html   overnight, across restarts
  heaptrace why -p 1234 --base old.json  what has grown since an earlier -o old.json
  heaptrace why -p 1234 --fast           who keeps the heap of a busy server")]
pub struct Args {
    /// A pid, or the name of a process, a unit, a container or a pod [default: this container, or a list of services]
    #[arg(value_name = "TARGET", conflicts_with = "exact")]
    targets: Vec<String>,
    /// Running processes; their descendants are watched too
    #[arg(short, long, takes_pids(), conflicts_with = "exact")]
    pid: Vec<PidList>,
    /// A systemd unit
    #[arg(long, value_name = "NAME", group = "exact")]
    unit: Option<String>,
    /// A container or a pod, by its name or the start of its id
    #[arg(long, value_name = "ID", group = "exact")]
    container: Option<String>,
    /// A cgroup of either version, with those below it
    #[arg(long, value_name = "PATH", group = "exact")]
    cgroup: Option<PathBuf>,
    /// Watch for this long; Ctrl-C ends it sooner [default: 30s; 5s for the list; no end with --listen]
    #[arg(long, value_name = "TIME", value_parser = parse_period)]
    duration: Option<Duration>,
    /// Name the holder that has grown since this JSON of `why` or `objects`
    #[arg(long, value_name = "FILE")]
    base: Option<PathBuf>,
    /// Sample allocations inside the processes, which changes their code until the watch ends
    #[arg(long)]
    fast: bool,
    /// Serve the kinds of memory and the largest holders at http://[IP:]PORT/metrics; a bare port means loopback
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    report: ReportArgs,
}

impl Args {
    /// `None` asks for the list of services.
    fn target(&self) -> Result<Option<Target>> {
        let listed: Result<Vec<PidList>, _> = self.targets.iter().map(|it| it.parse()).collect();
        Ok(Some(match (listed, &self.targets[..], self) {
            (.., Self { unit: Some(name), .. }) => Target::unit(name)?,
            (.., Self { container: Some(name), .. }) => Target::container(name)?,
            (.., Self { cgroup: Some(path), .. }) => Target::cgroup(path)?,
            (_, [], _) if self.pid.is_empty() => return Ok(Target::of_own_container()),
            (Ok(listed), ..) => Target::of_pids(&pids::all(&[&listed[..], &self.pid].concat()))?,
            (Err(_), [name], _) if self.pid.is_empty() && !name.trim().is_empty() => Target::named(name)?,
            (Err(problem), ..) => {
                return Err(crate::args::usage_error(format!("{problem}; `why` takes pids, or one name")));
            }
        }))
    }

    fn duration(&self, usual: Duration) -> Option<Duration> {
        self.duration.or(self.listen.is_none().then_some(usual))
    }

    fn serve(&self) -> Result<(Option<SharedPage>, Option<Server>)> {
        let Some(listener) = self.listen.map(Listener::bind).transpose()? else { return Ok((None, None)) };
        say(&listener.announcement(&["/metrics"]));
        let page = SharedPage::default();
        Ok((Some(page.clone()), Some(listener.serve_page(page)?)))
    }
}

fn when(duration: Option<Duration>) -> String {
    duration.map_or("at Ctrl-C".into(), |it| format!("in {}, or at Ctrl-C", units::duration(it)))
}

pub fn run(args: Args) -> Result<ExitCode> {
    refuse_if!(
        args.report.options.min_age.is_some(),
        "--min-age is for a trace; use it with --track-free or --resident"
    );
    let mut output = args.report.open()?;
    let base = args.base.as_deref().map(read_base).transpose()?;
    let Some(target) = args.target()? else { return rank(&args, output) };
    // Until the probes are in, Ctrl-C may simply end heaptrace.
    let variables = progress::showing(|progress| Variables::start(&target.pids(), base, progress))?;
    block_on(async {
        let mut signals = Signals::take(None)?;
        let ((page, _server), duration) = (args.serve()?, args.duration(WATCH));
        // A file is kept current where someone may look at it before the end.
        let is_rewritten = output.is_file() && duration.is_none_or(|it| it > 2 * WATCH);
        let mut follower = Follower::start(target, args.fast, variables, page, is_rewritten).await?;
        say(&format!("Tracing {} The report comes {}.", follower.announcement(), when(duration)));
        let mut end = std::pin::pin!(tokio::time::sleep(duration.unwrap_or(Duration::MAX)));
        let is_cut_short = loop {
            let event = tokio::select! {
                () = signals.interrupted() => break duration.is_some(),
                () = &mut end => break false,
                event = follower.next_event() => event,
            };
            let Some(event) = event else { break false };
            let Some(mut profile) = signals.skipping_downloads(follower.handle(event)).await? else {
                continue;
            };
            output.judge(&mut profile);
            // The disk may have room again by the end.
            if let Err(error) = output.report_against(&profile, heaptrace_profile::Baseline::None) {
                say(&format!("heaptrace: {error:#}"));
            }
        };
        let profile = signals.skipping_downloads(follower.conclude()).await;
        let closed = follower.close().await;
        let mut profile = profile?;
        if is_cut_short {
            profile.add_gap(GapKind::CutShort);
        }
        let judgement = output.judge(&mut profile);
        exit_status(judgement, output.report(&profile, None).and(closed).map(|()| ExitCode::SUCCESS))
    })
}

fn rank(args: &Args, mut output: Output) -> Result<ExitCode> {
    let options = &args.report.options;
    refuse_if!(
        args.fast
            || args.base.is_some()
            || args.report.has_budget()
            || !matches!(options.format(), Format::Text | Format::Json),
        "with no target, `why` only lists the services, as text or JSON; name a pid, a unit or a container"
    );
    block_on(async {
        let mut signals = Signals::take(None)?;
        let ((page, _server), duration) = (args.serve()?, args.duration(RANKING));
        let (mut host, begun) = (Host::default(), std::time::Instant::now());
        let mut rank = || {
            let all = host.rank();
            let gauges = |it: &heaptrace_profile::service::Summary| Gauges {
                name: it.name.clone(),
                charge: Some(it.end.clone()),
                ..Gauges::default()
            };
            page.iter().for_each(|page| page.set(&Vec::from_iter(all.iter().map(gauges))));
            all
        };
        let count = rank().len();
        say(&format!(
            "Tracing the memory of {count} services, with no probes. The list comes {}.",
            when(duration)
        ));
        let mut end = std::pin::pin!(tokio::time::sleep(duration.unwrap_or(Duration::MAX)));
        loop {
            tokio::select! {
                () = signals.interrupted() => break,
                () = &mut end => break,
                () = tokio::time::sleep(3 * RANKING), if page.is_some() => drop(rank()),
            }
        }
        let (all, elapsed) = (rank(), begun.elapsed());
        output.write_other(|out| services::write(&all, elapsed, options, out))?;
        Ok(ExitCode::SUCCESS)
    })
}
