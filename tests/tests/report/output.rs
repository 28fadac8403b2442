//! `-o`: what other users plant, who can read the file, and names that would lose or mislead.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use super::*;

const SUDO_USER: u32 = 61_001;

impl Saved {
    /// With a directory for the user who runs sudo, one for a stranger, and a file that only root may touch.
    fn shared() -> Result<Self> {
        let saved = Self::new(&server())?;
        saved.shell(
            "chmod 755 .; mkdir mine theirs system; chown 61001:61001 mine; chown 61002:61002 theirs
             chmod 755 system; echo kept >system/file; chmod 644 system/file",
        )?;
        Ok(saved)
    }

    /// `$0` is heaptrace.
    fn try_shell(&self, script: &str) -> Result<Finished> {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).arg(heaptrace_tests::heaptrace_path()?).current_dir(&self.0);
        run(shell.env_remove("SUDO_UID"))
    }

    fn shell(&self, script: &str) -> Result<String> {
        Ok(self.try_shell(script)?.success()?.stdout)
    }

    fn sudo_report(&self, output: &str) -> Result<Finished> {
        self.try_shell(&format!("umask 0; SUDO_UID=61001 SUDO_GID=61001 $0 report in.json -o {output}"))
    }

    fn owner_and_mode(&self, name: &str) -> Result<(u32, u32)> {
        let stat = self.path(name).metadata()?;
        Ok((stat.uid(), stat.mode() & 0o777))
    }

    fn assert_system_is_untouched(&self) -> Result<()> {
        assert_eq!(self.shell("ls -A system; cat system/file")?, "file\nkept\n");
        assert_eq!(self.owner_and_mode("system/file")?, (0, 0o644));
        Ok(())
    }
}

#[test]
fn what_another_user_planted_is_refused() -> Result<()> {
    let saved = Saved::shared()?;
    saved.shell(
        "cd theirs; ln -s ../system/file last; ln -s ../system/new dangling; ln -s ../system middle
         ln -s /dev/null device; mkfifo pipe; chown -h 61002 *
         ln -s theirs/last ../own; ln -s ../system/file ../roots; ln -P ../roots twin; mkfifo ../pipe; ln ../pipe same
         cd ../mine; ln -s ../system/file last; ln -s ../system middle; chown -h 61001 *",
    )?;
    for (output, cause) in [
        ("theirs/last", "`last` is a symbolic link of another user (uid 61002)"),
        ("theirs/dangling", "`dangling` is a symbolic link of another user"),
        ("theirs/middle/file", "`middle` is a symbolic link of another user"),
        ("theirs/middle/../system/new", "`middle` is a symbolic link of another user"),
        ("theirs/device", "`device` is a symbolic link of another user"),
        ("own", "`last` is a symbolic link of another user"),
        ("theirs/pipe", "`pipe` is a FIFO of another user"),
        ("theirs/twin", "`twin` is a hard link"),
        ("theirs/same", "`same` is a hard link"),
        ("mine/last", "to where it may not write"),
        ("mine/middle/new", "to where it may not write"),
        ("/proc/$$/cwd/own", "among another process's files"),
    ] {
        assert_has(&saved.sudo_report(output)?.exited_with(1)?.stderr, cause);
    }
    for command in ["log -o theirs/last -- true", "objects core -o theirs/last", "man-pages theirs/middle"] {
        assert_has(&saved.try_shell(&format!("$0 {command}"))?.exited_with(1)?.stderr, "of another user");
    }
    let state = saved.try_shell("HEAPTRACE_STATE_DIR=theirs/middle $0 status")?.exited_with(1)?;
    assert_has(&state.stderr, "of another user");
    saved.assert_system_is_untouched()
}

#[test]
fn a_directory_that_becomes_a_link_meanwhile_is_not_followed() -> Result<()> {
    let saved = Saved::shared()?;
    // The input opens only after the output has been checked.
    saved.shell(
        "mkdir theirs/out; mkfifo slow; $0 report slow -o theirs/out/file &
         exec 3>slow; mv theirs/out theirs/moved; ln -s ../system theirs/out; cat in.json >&3; exec 3>&-; wait $!",
    )?;
    assert_has(&fs::read_to_string(saved.path("theirs/moved/file"))?, "#1 ");
    saved.assert_system_is_untouched()
}

#[test]
fn a_report_is_for_its_owner_alone() -> Result<()> {
    let saved = Saved::shared()?;
    saved.shell(
        "touch theirs/bait roots; chmod 666 theirs/bait; chown 61002 theirs/bait; chmod 600 roots
         ln system/file theirs/hard; ln system/file mine/hard; mkdir mine/real; ln -s real mine/link
         touch mine/open mine/data; chmod 644 mine/open mine/data; chown -h 61001 mine/real mine/link mine/open mine/data",
    )?;
    for (output, options, expected) in [
        ("new", "", (SUDO_USER, 0o600)),
        ("theirs/bait", "", (SUDO_USER, 0o600)),
        ("mine/hard", "", (SUDO_USER, 0o600)),
        ("mine/link/new", "", (SUDO_USER, 0o600)),
        ("mine/open", "", (SUDO_USER, 0o644)),
        ("mine/data", "--show-contents", (SUDO_USER, 0o600)),
        ("theirs/hard", "", (0, 0o600)),
        ("roots", "", (0, 0o600)),
    ] {
        saved.sudo_report(&format!("{output} {options}"))?.success()?;
        assert_eq!(saved.owner_and_mode(output)?, expected, "{output}");
        assert_has(&fs::read_to_string(saved.path(output))?, "#1 ");
    }
    saved.assert_system_is_untouched()
}

#[test]
fn no_input_is_overwritten_by_any_of_its_names() -> Result<()> {
    let saved = Saved::new(&server())?;
    saved.shell(
        r"cp in.json base; echo leak:x >rules; echo packed >core; echo : >script; ln in.json hard; ln -s in.json soft
          printf '\177ELF' >library; echo '#!/bin/sh' >tool",
    )?;
    let everything = "cat in.json base rules core script library tool";
    let before = saved.shell(everything)?;
    for words in [
        "report in.json -o in.json",
        "report in.json -o hard",
        "report soft -o ./in.json",
        "report - -o soft <in.json",
        "report in.json -o /dev/fd/3 3>>in.json",
        "report in.json --base base -o base",
        "report in.json --suppress rules -o rules",
        "dump -p 4194305 --suppress rules -o rules",
        "objects core -o core",
        "objects core --exe script -o script",
        "objects core -o library",
        "-o script -- sh script",
        "log -o tool -- true",
    ] {
        assert_has(&saved.try_shell(&format!("$0 {words}"))?.exited_with(2)?.stderr, "would overwrite");
    }
    assert_eq!(saved.shell(everything)?, before);
    Ok(())
}

#[test]
fn a_format_that_cannot_be_written_is_refused_before_anything_runs() -> Result<()> {
    let saved = Saved::new(&server())?;
    for (words, cause) in [
        (
            "report in.json -o heap.png",
            "names a .png file, which this command cannot write; use one of .txt, .json",
        ),
        ("report in.json -o heap.CSV.gz", ".csv file"),
        ("report in.json --format json -o heap.json.zst", "cannot pack"),
        ("-o heap.pdf -- touch ran", ".pdf file"),
        ("log -o calls.html -- touch ran", "use one of .txt, .json,"),
        ("top -p 4194305 -o heap.png", ".png file"),
        ("why -p 4194305 -o heap.png", ".png file"),
        ("dump -p 4194305 -o heap.png", ".png file"),
        ("objects -p 4194305 -o heap.png", ".png file"),
    ] {
        assert_has(&saved.try_shell(&format!("$0 {words}"))?.exited_with(2)?.stderr, cause);
    }
    assert_eq!(saved.shell("ls -A")?, "in.json\n");
    for (options, start) in
        [("a.example.com", "heaptrace: "), ("a.jsonl", "{"), ("a.yaml --format json", "{")]
    {
        saved.report(&format!("-o {options}"))?;
        assert!(saved.shell("cat a.*; rm a.*")?.starts_with(start), "{options}");
    }
    Ok(())
}
