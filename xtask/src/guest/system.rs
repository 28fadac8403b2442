//! The machines that can be booted.

use std::fmt;

use anyhow::{Context, Result};
use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Arch {
    #[value(name = "x86_64")]
    X86_64,
    Aarch64,
    Armhf,
}

/// What each tool calls an architecture.
pub struct Names {
    pub own: &'static str,
    pub debian: &'static str,
    pub kernel: &'static str,
    pub gnu: &'static str,
    pub musl: &'static str,
    pub rust: &'static str,
}

impl Arch {
    pub fn host() -> Result<Self> {
        let arch = Self::from_str(std::env::consts::ARCH, false).ok();
        arch.context("guests need an x86_64 or aarch64 host")
    }

    pub fn names(self) -> Names {
        match self {
            Self::X86_64 => Names {
                own: "x86_64",
                debian: "amd64",
                kernel: "linux-image-amd64",
                gnu: "x86_64-linux-gnu",
                musl: "x86_64-linux-musl",
                rust: "x86_64-unknown-linux-gnu",
            },
            Self::Aarch64 => Names {
                own: "aarch64",
                debian: "arm64",
                kernel: "linux-image-arm64",
                gnu: "aarch64-linux-gnu",
                musl: "aarch64-linux-musl",
                rust: "aarch64-unknown-linux-gnu",
            },
            Self::Armhf => Names {
                own: "armhf",
                debian: "armhf",
                kernel: "linux-image-armmp-lpae",
                gnu: "arm-linux-gnueabihf",
                musl: "arm-linux-musleabihf",
                rust: "armv7-unknown-linux-gnueabihf",
            },
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Release {
    /// Linux 6.1, glibc 2.36
    Bookworm,
    /// Linux 6.12, glibc 2.41
    Trixie,
    /// The newest kernel that Debian offers for trixie, fully preemptible
    TrixieBackports,
}

impl Release {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bookworm => "bookworm",
            Self::Trixie => "trixie",
            Self::TrixieBackports => "trixie-backports",
        }
    }
}

#[derive(Clone, Copy)]
pub struct System {
    pub arch: Arch,
    pub release: Release,
}

impl fmt::Display for System {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.arch.names().own, self.release.name())
    }
}
