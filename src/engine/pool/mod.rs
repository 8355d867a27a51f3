//! What is kept ready, so that a caller need not wait for it.
//!
//! | Thing | Is | Saves |
//! |---|---|---|
//! | A ready sandbox | Paused, with Python and a shell started | All of a boot |
//! | A template | The checkpoint of one such | Importing the usual libraries |
//! | A spare | gVisor's processes, with no guest | `runsc create`, for any boot or waking |
//!
//! The first two are kept for each shape of sandbox that is in demand. What starts from one template
//! shares a hash seed and an address layout, so a shape belongs to the first owner who takes from
//! it. Nothing here is recorded, so a later daemon takes it all for debris. Nothing that has been
//! handed out ever comes back.

mod keeper;

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Owner;
use super::awake::Awake;
use super::boot::{Blank, Plan};
use crate::locked::Locked;
use crate::network::Mode;
use crate::runtime::{Checkpoint, Mould};
use crate::store::Machine;

/// Beside the default one: for one owner, and for all.
const MAX_OWNERS_SHAPES: usize = 3;
const MAX_SHAPES: usize = 12;
/// A shape other than the default is stocked from its second use, until it is this long unused.
const DEMAND_LASTS: Duration = Duration::from_secs(600);
/// With less, an interpreter that nobody asked for would take too much of the user's memory.
const MIN_MEMORY_FOR_PYTHON_MB: u64 = 1024;

#[derive(Clone, Copy)]
pub struct Settings {
    /// Ready sandboxes of each shape.
    pub size: usize,
    pub templates: bool,
    pub spares: usize,
}

pub struct Pool {
    settings: Settings,
    stocks: Mutex<Stocks>,
    changed: Notify,
    closed: CancellationToken,
    /// Held while scrap is destroyed, so that whoever needs the room can wait for it.
    scrapping: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Stocks {
    /// Each list has the most recently wanted last.
    shapes: Vec<Shape>,
    spares: Vec<Spare>,
    /// Instances to be destroyed, by name.
    scrap: Vec<String>,
}

struct Shape {
    id: u64,
    owner: Option<Owner>,
    plan: Plan,
    is_default: bool,
    uses: u32,
    wanted_at: Instant,
    template: Option<Checkpoint>,
    /// When its templates last could not be restored.
    rejections: [Option<Instant>; 2],
    /// After a failure, it is not stocked before this.
    retry_at: Instant,
    #[allow(clippy::vec_box, reason = "they come and go boxed")]
    ready: Vec<Box<Awake>>,
}

struct Spare {
    mould: Mould,
    wanted_at: Instant,
    blank: Option<Blank>,
}

/// The best that the pool has for a new sandbox.
pub enum Start {
    Ready(Box<Awake>),
    Template(Checkpoint),
    Cold,
}

impl Pool {
    pub fn new(settings: Settings) -> Self {
        let (stocks, changed, closed, scrapping) = Default::default();
        Self { settings, stocks, changed, closed, scrapping }
    }

    /// For a sandbox from an image.
    pub fn take(&self, plan: &Plan, owner: &Owner) -> Start {
        if self.settings.size == 0 && !self.settings.templates {
            return Start::Cold;
        }
        self.changed.notify_one();
        let mut stocks = self.stocks();
        stocks.prune(self.settings);
        let shape = stocks.want_shape(plan, Some(owner));
        shape.uses = shape.uses.saturating_add(1);
        match shape.ready.pop() {
            Some(awake) => Start::Ready(awake),
            None => shape.template.clone().map_or(Start::Cold, Start::Template),
        }
    }

    pub fn take_spare(&self, mould: &Mould) -> Option<Blank> {
        if self.settings.spares == 0 {
            return None;
        }
        self.changed.notify_one();
        let mut stocks = self.stocks();
        stocks.prune(self.settings);
        stocks.want_spare(mould).blank.take()
    }

    /// It could not be restored.
    pub fn reject(&self, template: &Checkpoint) {
        for shape in &mut self.stocks().shapes {
            if shape.template.take_if(|it| it.files.name == template.files.name).is_some() {
                shape.rejections = [shape.rejections[1], Some(Instant::now())];
            }
        }
    }

    /// Lets go of everything, and has the default shape stocked anew if there is room.
    pub fn clear(&self) {
        let mut stocks = self.stocks();
        stocks.scrap_where(|_| true, |_| true);
        self.changed.notify_one();
    }

    pub fn ready(&self) -> usize {
        self.stocks().shapes.iter().map(|shape| shape.ready.len()).sum()
    }

    pub fn close(&self) {
        self.closed.cancel();
    }

    fn stocks(&self) -> MutexGuard<'_, Stocks> {
        self.stocks.locked()
    }
}

impl Stocks {
    /// Without an owner, whichever was wanted last.
    fn want_shape(&mut self, plan: &Plan, owner: Option<&Owner>) -> &mut Shape {
        let is_open = |shape: &Shape| {
            owner.is_none() || shape.owner.as_ref().is_none_or(|it| Some(it) == owner)
        };
        let place = self.shapes.iter().rposition(|shape| is_open(shape) && shape.suits(plan));
        let (known, wanted_at) = (place.map(|place| self.shapes.remove(place)), Instant::now());
        let shape = known.unwrap_or_else(|| Shape {
            id: rand::random(),
            owner: None,
            plan: plan.clone(),
            is_default: false,
            uses: 0,
            wanted_at,
            template: None,
            rejections: [None; 2],
            retry_at: wanted_at,
            ready: Vec::new(),
        });
        self.shapes.push_mut(Shape { wanted_at, owner: shape.owner.or(owner.cloned()), ..shape })
    }

    fn want_spare(&mut self, mould: &Mould) -> &mut Spare {
        let known = self.spares.extract_if(.., |spare| spare.mould == *mould).next();
        let blank = known.and_then(|spare| spare.blank);
        self.spares.push_mut(Spare { mould: mould.clone(), wanted_at: Instant::now(), blank })
    }

    /// Scraps what has died, is no longer in demand, or is too much.
    fn prune(&mut self, settings: Settings) {
        for shape in &mut self.shapes {
            let dead = shape.ready.extract_if(.., |awake| awake.instance.has_exited());
            self.scrap.extend(dead.map(|awake| awake.instance.name().into()));
        }
        let dead = |spare: &mut Spare| spare.blank.take_if(|blank| blank.created.has_exited());
        self.scrap
            .extend(self.spares.iter_mut().filter_map(dead).map(|it| it.created.name().into()));

        let mut by_owner = HashMap::<Option<Owner>, usize>::new();
        for shape in self.shapes.iter().filter(|shape| !shape.is_default) {
            *by_owner.entry(shape.owner.clone()).or_default() += 1;
        }
        let mut shapes: usize = by_owner.values().sum();
        let mut spares = self.spares.len();
        let goes = |count: &mut usize, most, wanted_at: Instant| {
            let goes = *count > most || wanted_at.elapsed() > DEMAND_LASTS;
            *count -= usize::from(goes);
            goes
        };
        self.scrap_where(
            |shape| {
                let Some(own) = by_owner.get_mut(&shape.owner).filter(|_| !shape.is_default) else {
                    return false;
                };
                let most =
                    if goes(own, MAX_OWNERS_SHAPES, shape.wanted_at) { 0 } else { MAX_SHAPES };
                goes(&mut shapes, most, shape.wanted_at)
            },
            |spare| goes(&mut spares, settings.spares, spare.wanted_at),
        );
    }

    fn scrap_where(
        &mut self,
        shapes: impl FnMut(&mut Shape) -> bool,
        spares: impl FnMut(&mut Spare) -> bool,
    ) {
        let ready = self.shapes.extract_if(.., shapes).flat_map(|shape| shape.ready);
        self.scrap.extend(ready.map(|awake| awake.instance.name().into()));
        let blanks = self.spares.extract_if(.., spares).filter_map(|spare| spare.blank);
        self.scrap.extend(blanks.map(|blank| blank.created.name().into()));
    }
}

impl Shape {
    /// Whether the two agree in all that is fixed at boot.
    fn suits(&self, plan: &Plan) -> bool {
        let fixed = |machine: &Machine| Machine {
            network: Mode::None,
            allow_hosts: Vec::new(),
            image: String::new(),
            ..machine.clone()
        };
        fixed(&self.plan.machine) == fixed(&plan.machine)
    }
}

fn starts_python(Machine { languages, cpus, memory_mb, .. }: &Machine) -> bool {
    let is_large = *memory_mb >= MIN_MEMORY_FOR_PYTHON_MB && *cpus >= 1.0;
    is_large && languages.iter().any(|language| language == "python")
}
