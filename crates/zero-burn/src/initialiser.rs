//! First weights from the modules' own initialisers.
//!
//! Those are code, which makes a whole parameter at once. So a rank builds one module at a time, draws one of its
//! parameters at a time, and keeps its own range. The seeds come from names, so all ranks draw the same.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context as _, Result, ensure};
use burn::tensor::Device;
use xxhash_rust::xxh3::xxh3_64_with_seed;
use zero_partition::device::SliceMut;
use zero_partition::{Buffer, Init, Initialiser, ParamSpec, Source};

use crate::guard::seeded;
use crate::storage::into_buffer;
use crate::walk::Found;

/// A unit's name, and the code that builds its module.
pub(crate) struct Recipe {
    pub unit: String,
    /// Tells this unit's draws from those of every other.
    pub key: u64,
    pub build: Box<dyn Fn() -> Vec<Found>>,
}

/// For each parameter's name, the recipe of the first unit that holds it.
pub(crate) type Recipes = HashMap<String, Rc<Recipe>>;

pub(crate) struct FromModules {
    seed: u64,
    device: Device,
    recipes: Recipes,
    /// The parameters of the last module built that are yet to be drawn.
    undrawn: RefCell<Vec<Found>>,
    /// The last one drawn, since offload asks for it in pieces.
    drawn: RefCell<Option<(String, Buffer)>>,
}

impl FromModules {
    pub fn new(seed: u64, device: Device, recipes: Recipes) -> Self {
        Self { seed, device, recipes, undrawn: RefCell::default(), drawn: RefCell::default() }
    }

    fn under_seed<T>(&self, key: &[u8], work: impl FnOnce() -> Result<T>) -> Result<T> {
        seeded(&self.device, xxh3_64_with_seed(key, self.seed), work)
    }

    fn draw(&self, spec: &ParamSpec) -> Result<Buffer> {
        let name = spec.name();
        let Recipe { unit, key, build } = &**self.recipes.get(name).context(
            "this initialiser does not know it; take the initialiser from the whole chain, before it trains",
        )?;
        let mut undrawn = self.undrawn.borrow_mut();
        let position = |undrawn: &[Found]| undrawn.iter().position(|found| found.name == name);
        if position(&undrawn).is_none() {
            undrawn.clear();
            *undrawn = self.under_seed(&key.to_le_bytes(), || Ok(build()))?;
        }
        let changed =
            || format!("unit `{unit}` was built otherwise this time; build the same module each time");
        let index = position(&undrawn).with_context(changed)?;
        let found = undrawn.swap_remove(index);
        self.under_seed(name.as_bytes(), || {
            let value = (found.draw)();
            ensure!(value.shape() == spec.shape(), "it is {value:?}, not {:?}: {}", spec.shape(), changed());
            into_buffer(value, spec.dtype())
        })
    }
}

impl Source for FromModules {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> Result<()> {
        if *spec != spec.clone().init(Init::Custom) {
            // `declare` chose another start.
            return Initialiser::new(self.seed).fill(spec, start, out);
        }
        if out.is_empty() {
            return Ok(());
        }
        let last =
            self.drawn.take().filter(|(name, whole)| name == spec.name() && whole.dtype() == out.dtype());
        let whole = last.map_or_else(|| self.draw(spec), |(_, whole)| Ok(whole))?;
        let range = start..start.saturating_add(out.len());
        ensure!(
            range.end <= whole.len() && whole.dtype() == out.dtype(),
            "{whole:?} has no such range: {range:?}"
        );
        out.bytes().copy_from_slice(whole.host()?.range(range).bytes());
        self.drawn.replace(Some((spec.name().to_owned(), whole)));
        Ok(())
    }
}
