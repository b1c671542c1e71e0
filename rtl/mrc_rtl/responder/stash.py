"""Immediate values, held until their message and all before it have arrived."""

from amaranth.hdl import Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import data

from mrc_driver.config import MAX_WIMM, NicConfig
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Declared, Struct, assign, field
from mrc_rtl.lib.contracts import Followers, expect
from mrc_rtl.lib.pipeline import Pipeline
from mrc_rtl.lib.ram import Ram
from mrc_rtl.serial import larger, near_before, saturate

_IMMEDIATE = data.StructLayout({"psn": 24, "value": 32, "length": 32})


class Receives(Declared):
    """What a QP keeps of its immediate values, and of the receives that they complete."""

    rqmsn = field(16)  # the oldest that is known to be unfinished; an older one may yet arrive
    stash_span = field(range(MAX_WIMM + 1))  # from that one to the newest that is held
    receives_posted = field(16)
    receives_taken = field(16)
    stashed = field(MAX_WIMM)  # by RQMSN modulo 32


class _Weighed(Declared):
    """How the request's immediate value would fit. The last four follow the first three."""

    ahead = field(signed(16))  # of the oldest RQMSN
    available = field(16)  # receives
    empty = field()
    span = field(7)  # with it
    oldest = field()
    reachable = field()  # it is within 32 of the oldest, so `span` has not wrapped
    receives = field(7)


class Stash:
    """6.3.3: each value is kept until its receive completes. One RAM serves all QPs, and the
    driver gives each a share.

    6.2.2.4 gives the RQMSN no first value, so only the differences between those held matter.
    """

    def __init__(
        self,
        m: Module,
        config: NicConfig,
        pipeline: Pipeline,
        cack_psn: Value,
        options: Struct,
        write: Struct,
    ) -> None:
        self._m, self._options, self._write = m, options, write
        self.s, self.loading, _ = pipeline.keep(Receives)
        s, x = self.s, _Weighed("immediate", config)
        self._x, self._followers = x, Followers(m)
        follow = self._followers.follow
        follow(x.ahead, write.rqmsn - s.rqmsn)
        follow(x.available, s.receives_posted - s.receives_taken)
        follow(x.empty, s.stash_span == 0)
        step = x.ahead[:6].as_signed()
        wider = Mux(step < 0, s.stash_span - step, larger(s.stash_span, x.ahead[:5] + 1))
        follow(x.span, Mux(x.empty, 1, wider))
        follow(x.oldest, x.empty | (x.ahead < 0))
        follow(x.reachable, x.empty | x.ahead[5:].all() | ~x.ahead[5:].any())
        follow(x.receives, saturate(x.available, 7))
        self.fits = named(m, x.reachable & (x.span <= options.max_wimm) & (x.span <= MAX_WIMM))
        self.has_receive = named(m, x.span <= x.receives)
        """These two are valid from an event's third step."""

        self._ram = Ram(m, "stash", _IMMEDIATE, config.stash)
        self.first = self._ram.read_registered(self._address(s.rqmsn), old_row=False)
        """The entry of `s.rqmsn`, two cycles after either changed."""
        self.first_due = Signal(reset_less=True)
        """A cycle later still: it is held, and all up to it has arrived."""
        held = s.stashed.bit_select(s.rqmsn[:5], 1)
        m.d.sync += self.first_due.eq(held & ~near_before(cack_psn, self.first.psn))
        self._changes = Signal(name="stash_changes")
        self._changed = Signal(3, name="stash_changed")
        m.d.sync += self._changed.eq(Cat(self._changes | pipeline.load, self._changed))

    def start(self, msn: Value) -> None:
        before = named(self._m, msn - 1, 16)
        self._m.d.sync += assign(self.s, rqmsn=msn, receives_posted=before, receives_taken=before)

    def _address(self, rqmsn: Value) -> Value:
        return named(self._m, self._options.stash_base | rqmsn[:5] & self._options.stash_mask)

    def weighed(self) -> None:
        """Call it where `fits` or `has_receive` is used."""
        self._followers.rely_on(*self._x.signals.values())

    def put(self, psn: Value) -> None:
        m, write, s = self._m, self._write, self.s
        self._ram.write(self._address(write.rqmsn), Cat(psn, write.immdt, write.dma_length))
        m.d.comb += self._changes.eq(1)
        m.d.sync += assign(s, stashed=s.stashed | 1 << write.rqmsn[:5], stash_span=self._x.span)
        with m.If(self._x.oldest):
            m.d.sync += s.rqmsn.eq(write.rqmsn)

    def release_first(self) -> None:
        """`first` stays for two cycles more."""
        m, s = self._m, self.s
        expect(m, self._changed == 0, "an immediate value is released before it has been read")
        m.d.comb += self._changes.eq(1)
        m.d.sync += assign(
            s,
            stashed=s.stashed & ~(1 << s.rqmsn[:5]),
            rqmsn=s.rqmsn + 1,
            stash_span=s.stash_span - 1,
        )
