//! The simulated machine's description, which reaches a process through its environment.

use std::process::Command;
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub seed: u64,
    pub gpus: u64,
    pub memory: u64,
    pub driver_version: u64,
    pub nccl_version: u64,
    pub patience_ms: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            seed: 0,
            gpus: 8,
            memory: 16 << 30,
            driver_version: 13000,
            nccl_version: 23000,
            patience_ms: 120_000,
        }
    }
}

impl Settings {
    fn variables(&mut self) -> [(&'static str, &mut u64); 6] {
        [
            ("ZERO_SIM_SEED", &mut self.seed),
            ("ZERO_SIM_GPUS", &mut self.gpus),
            ("ZERO_SIM_MEMORY", &mut self.memory),
            ("ZERO_SIM_DRIVER_VERSION", &mut self.driver_version),
            ("ZERO_SIM_NCCL_VERSION", &mut self.nccl_version),
            ("ZERO_SIM_PATIENCE_MS", &mut self.patience_ms),
        ]
    }

    pub fn export(mut self, command: &mut Command) {
        command.envs(self.variables().map(|(name, value)| (name, value.to_string())));
    }
}

/// This process's settings.
pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let mut settings = Settings::default();
    for (name, value) in settings.variables() {
        if let Ok(text) = std::env::var(name) {
            *value = text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}"));
        }
    }
    settings
});
