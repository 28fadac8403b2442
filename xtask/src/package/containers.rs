//! Runs the image under runc, in each of the places that the manual names.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::{Process, Program, Trace, copy_executable};
use serde_json::{Value, json};

use super::VERSION;
use crate::setup::as_root;
use crate::shell::Run;

/// What root has in a container that is not privileged, as far as it bears on reading a process.
const USUAL: [&str; 3] = ["CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_KILL"];
const FOR_PROBES: [&str; 3] = ["CAP_SYS_ADMIN", "CAP_SYS_PTRACE", "CAP_DAC_OVERRIDE"];

struct Runtime {
    work: PathBuf,
    /// What umoci has made of the image's configuration.
    config: Value,
    started: Vec<String>,
}

impl Runtime {
    fn runc(&self) -> Command {
        let mut runc = as_root("runc");
        runc.arg("--root").arg(self.work.join("state"));
        runc
    }

    /// With `pids`, the container joins that pid namespace; an empty one is the host's.
    fn run(
        &mut self,
        name: &str,
        arguments: &[&str],
        capabilities: &[&str],
        pids: Option<&str>,
    ) -> Result<Command> {
        let (mut config, id) = (self.config.clone(), format!("{name}-{}", std::process::id()));
        let process = &mut config["process"];
        (process["terminal"], process["args"]) = (false.into(), json!(arguments));
        process["capabilities"] =
            json!({ "bounding": capabilities, "effective": capabilities, "permitted": capabilities });
        config["root"]["path"] = json!(self.work.join("bundle/rootfs"));
        // So the cgroup is made below the present one.
        config["linux"]["cgroupsPath"] = json!(id);
        config["linux"]["resources"] = json!({ "memory": { "limit": 400 << 20 } });
        let mut namespaces =
            Vec::from(["mount", "ipc", "uts", "network", "cgroup"].map(|it| json!({ "type": it })));
        namespaces.extend((pids != Some("")).then(|| json!({ "type": "pid", "path": pids })));
        config["linux"]["namespaces"] = namespaces.into();
        let bundle = self.work.join(&id);
        fs::create_dir(&bundle).and_then(|()| fs::write(bundle.join("config.json"), config.to_string()))?;
        let mut runc = self.runc();
        runc.args(["run", "--bundle"]).arg(bundle).arg(&id);
        self.started.push(id);
        Ok(runc)
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.started.iter().for_each(|id| drop(self.runc().args(["delete", "--force", id]).output()));
        drop(as_root("rm").arg("-r").arg(&self.work).output());
    }
}

pub fn check(image: &Path, root: &Path) -> Result<()> {
    let work = root.join("containers");
    fs::create_dir_all(work.join("layout"))?;
    Command::new("tar").arg("-C").arg(work.join("layout")).arg("-xf").arg(image).run()?;
    let mut unpack = as_root("umoci");
    unpack
        .current_dir(&work)
        .args(["unpack", "--image", &format!("layout:heaptrace:{VERSION}"), "bundle"])
        .run()?;
    as_root("chown").args(["-R", "--reference"]).arg(root).arg(work.join("bundle")).run()?;
    let config: Value = serde_json::from_slice(&fs::read(work.join("bundle/config.json"))?)?;
    ensure!(
        config["process"]["args"] == json!(["/heaptrace", "why"]),
        "the image runs {}",
        config["process"]["args"]
    );
    let binary = work.join("bundle/rootfs/heaptrace");
    copy_executable(
        &Program::c("hoards.c").flags(["-g", "-static"]).build()?,
        &binary.with_file_name("hoards"),
    )?;
    let mut runtime = Runtime { work, config, started: Vec::new() };

    for place in ["inside", "beside", "host", "privileged"] {
        let arguments = ["/hoards", "/", "/dev/shm", "shm", "heap"];
        let mut target =
            Process::spawn(&mut runtime.run(&format!("shop-{place}"), &arguments, &USUAL, None)?)?;
        target.stdout.wait_for("ready").with_context(|| target.stderr.text())?;
        let id = runtime.started.last().context("no container")?.clone();
        let state: Value = serde_json::from_str(&runtime.runc().args(["state", &id]).read()?)?;
        let why = ["/heaptrace", "why", "--duration=1h", "--format=json", "--container", &id];
        let mut command = match place {
            "inside" => runtime.runc(),
            "beside" => runtime.run(
                place,
                &why[..4],
                &["CAP_SYS_PTRACE"],
                Some(&format!("/proc/{}/ns/pid", state["pid"])),
            )?,
            "privileged" => runtime.run(place, &why, &FOR_PROBES, Some(""))?,
            _ => as_root(&binary),
        };
        match place {
            "inside" => command.args(["exec", &id]).args(&why[..4]),
            "host" => command.args(&why[1..]),
            _ => &mut command,
        };
        let watch = Trace::start(&mut command)?;
        target.send("")?;
        target.stdout.wait_for("done")?;
        let verdict = watch.stop()?.success()?.json()?["verdict"].take();
        let has_probes = ["host", "privileged"].contains(&place);
        let words = ["is in tmpfs: /dev/shm/blob", "held by kept"]
            .into_iter()
            .chain(has_probes.then_some("remember at hoards.c"));
        let summary = verdict["summary"].as_str().unwrap_or_default();
        let is_right =
            verdict["kind"] == "tmpfs" && verdict["service"]["cgroup"]["end"]["limit_bytes"] == 400 << 20;
        ensure!(
            is_right && words.into_iter().all(|it| summary.contains(it)),
            "{place}: {summary}\n{}",
            verdict["service"]
        );
        target.finish()?.success()?;
    }
    Ok(())
}
