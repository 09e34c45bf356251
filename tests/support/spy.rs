//! A chain that tells a test what the engine has it do.

use anyhow::Result;
use candle_core::Tensor;
use zero_candle::{Chain, Context, Tape};
use zero_partition::{self as zero, Buffer, GradSink, Model, ParamId, ParamSpec, Shaped, UnitSpec};

#[allow(dead_code, reason = "each test reads what it needs")]
pub enum Event<'a> {
    /// A unit's forward pass is about to run.
    Forward(usize, &'a Context<'a>),
    /// A backward pass is about to run.
    Backward,
    /// That pass has returned.
    Done,
    /// A tensor arrives from another stage, or from a cast.
    Import(&'a Shaped),
}

pub struct Spy {
    chain: Chain,
    note: Box<dyn Fn(Event<'_>)>,
}

impl Spy {
    pub fn new(chain: Chain, note: impl Fn(Event<'_>) + 'static) -> Self {
        Self { chain, note: Box::new(note) }
    }
}

impl Model for Spy {
    type Tensor = Tensor;
    type Tape = Tape;

    fn params(&self) -> &[ParamSpec] {
        self.chain.params()
    }

    fn units(&self) -> &[UnitSpec] {
        self.chain.units()
    }

    fn attach(&mut self, device: &zero::Device) -> Result<()> {
        self.chain.attach(device)
    }

    fn install(&mut self, id: ParamId, full: Buffer) -> Result<()> {
        self.chain.install(id, full)
    }

    fn evict(&mut self, id: ParamId) -> Result<Option<Buffer>> {
        self.chain.evict(id)
    }

    fn forward(
        &mut self,
        unit: usize,
        inputs: &[Tensor],
        context: &Context,
    ) -> Result<(Vec<Tensor>, Option<Tape>)> {
        (self.note)(Event::Forward(unit, context));
        self.chain.forward(unit, inputs, context).inspect(|_| (self.note)(Event::Done))
    }

    fn backward(
        &mut self,
        tape: Tape,
        gradients: Vec<Option<Tensor>>,
        sink: &mut GradSink,
    ) -> Result<Vec<Option<Tensor>>> {
        (self.note)(Event::Backward);
        self.chain.backward(tape, gradients, sink).inspect(|_| (self.note)(Event::Done))
    }

    fn dtype(&self, tensor: &Tensor) -> Result<zero::DType> {
        self.chain.dtype(tensor)
    }

    fn export(&self, tensor: &Tensor) -> Result<Shaped> {
        self.chain.export(tensor)
    }

    fn import(&self, tensor: Shaped) -> Result<Tensor> {
        (self.note)(Event::Import(&tensor));
        self.chain.import(tensor)
    }
}
