//! Who may control a trace, and whom a client believes.

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;

use heaptrace_tests::{copy_executable, heaptrace_path};

use super::*;

const OWNER: u32 = 61_001;
const STRANGER: u32 = 61_002;

#[test]
fn only_root_and_the_owner_are_admitted() -> Result<()> {
    let mut scene = Scene::new()?;
    let binary = scene.scratch.path().join("heaptrace");
    copy_executable(&heaptrace_path()?, &binary)?;
    let sudo = [("SUDO_UID", OWNER.to_string()), ("SUDO_GID", OWNER.to_string())];
    run(scene.aim(heaptrace()?, "on").envs(sudo.clone()))?.success()?;
    scene.order("keep 2")?;
    let run_as = |uid, words: &str| run(scene.aim(Command::new(&binary), words).uid(uid).gid(uid));

    assert_has(&run_as(OWNER, "dump")?.success()?.stdout, "in 2 calls");
    run_as(OWNER, "off")?.success()?;
    run_as(OWNER, "on")?.success()?;
    assert_has(&run_as(OWNER, "on --force")?.exited_with(1)?.stderr, "sudo");
    // The client writes the file, so the daemon's privileges are no help.
    assert_has(&run_as(OWNER, "dump -o heap.txt")?.exited_with(1)?.stderr, "Permission denied");
    run(scene.aim(heaptrace()?, "dump -o heap.txt").envs(sudo))?.success()?;
    assert_eq!(scene.scratch.path().join("heap.txt").metadata()?.uid(), OWNER);

    // With the second mode, only the daemon's own check is left.
    let socket = &scene.sockets()?[0];
    assert_eq!((socket.metadata()?.uid(), socket.metadata()?.mode() & 0o777), (OWNER, 0o600));
    for mode in [0o600, 0o666] {
        fs::set_permissions(socket, fs::Permissions::from_mode(mode))?;
        for command in ["dump", "status", "on", "off", "reset", "stop"] {
            let done = run_as(STRANGER, command)?.exited_with(1)?;
            assert_has(&done.stderr, "admits only root and the user who started it");
            assert_eq!(done.stdout, "");
        }
    }
    assert_eq!(scene.counts()?, (2, None));
    run_as(OWNER, "stop")?.success().map(drop)
}

#[test]
fn a_directory_that_others_can_write_is_refused() -> Result<()> {
    let scene = Scene::new()?;
    fs::create_dir(scene.state())?;
    for (uid, mode) in [(0, 0o1777), (0, 0o775), (STRANGER, 0o755)] {
        chown(scene.state(), Some(uid), None)?;
        fs::set_permissions(scene.state(), fs::Permissions::from_mode(mode))?;
        scene.refuses("on", "cannot be trusted")?;
        scene.refuses("dump", "cannot be trusted")?;
    }
    Ok(())
}
