"""Which EV each packet takes."""

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data

from mrc_driver.commands import Op
from mrc_rtl.host.contract import Table
from mrc_rtl.lib.bits import any_by_part, from_bit, lowest, named, none_set, priority
from mrc_rtl.lib.block import Struct, assign, copy, view
from mrc_rtl.lib.contracts import expect
from mrc_rtl.lib.ram import Ram
from mrc_rtl.lib.steps import wait
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.steps import Step

DEBT_BITS = 3
_PART = 8


def bad_evs(debts: Struct) -> Value:
    """An EV is ASSUMED_BAD while it owes answered probes. Word n has bit n of each EV's debt."""
    return Value.cast(debts[0] | debts[1] | debts[2])


def of_class(bits: Value, turn: Value) -> Value:
    """The ranks that are `turn` modulo 4. Replies take the first good EV of each class."""
    return bits & (1 << turn).replicate(8)


def _shuffle(m: Module, bits: Value, salt: Value) -> Value:
    """Bit n of the result is bit n ^ salt."""
    for level in range(len(salt)):
        span = 1 << level
        parts = [bits[n : n + span] for n in range(0, len(bits), span)]
        bits = named(m, Mux(salt[level], Cat(parts[n ^ 1] for n in range(len(parts))), bits))
    return bits


class EvSelection:
    """EV states are kept in rows of up to 32, so that a pick is one find-first in one word.

    9.3.1: each lap visits a row in a new order, rank = position ^ salt, and uses each EV once.
    One whose packet came through unmarked is taken once more, out of turn, if its profile says so.
    """

    def __init__(self, qp: Qp) -> None:
        self._qp, m, config = qp, qp.m, qp.config
        size = config.row_size
        debts = data.ArrayLayout(size, DEBT_BITS)
        layout = data.StructLayout(
            {
                "debts": debts,
                "skip": size,  # 9.3.1: to be passed over once
                "awaiting": size,  # probed, and not yet answered
                "bad_count": 6,
                "in_use": 7,  # active EVs plus bad ones: each bad EV lets the next backup in
                "position": range(size + 1),  # in this lap
                "salt": range(size),
            }
        )
        self.number = Signal(range(config.rows), name="row_number")
        """`stored` and `profile` are of this row from the third step after it was set."""
        self.address = Signal.like(self.number, name="row_address")
        m.d.comb += self.address.eq(self.number)
        self._debts = Ram(m, "ev_debts", debts, config.qps * config.rows)
        self._rows = Ram(m, "ev_rows", layout.size - debts.size, config.qps * config.rows)
        address = named(m, Cat(self.address, qp.context))
        profile = Table(m, config, qp.io.bus, Op.SET_EV_ROW).read(self.address, qp.path.profile)
        self.stored, self.profile = view(layout, "stored_row"), view(profile.shape(), "ev_profile")
        m.d.sync += self.stored.eq(
            Cat(self._debts.share_address(address), self._rows.read(address))
        )
        m.d.sync += self.profile.eq(profile)
        self._last_read = Signal.like(self.number, name="row_last_read")
        self._stored_number = Signal.like(self.number, name="row_stored")
        m.d.sync += [self._last_read.eq(self.address), self._stored_number.eq(self._last_read)]
        self.row, self.new_row = view(layout, "row"), view(layout, "new_row")
        m.d.comb += self.new_row.eq(self.row)

        reverse = qp.io.reverse
        m.d.comb += reverse.bad.eq(
            bad_evs(self._debts.read(Cat(reverse.row, qp.local(reverse.context))))
        )
        self._changing = Signal(name="evs_changing")
        m.d.comb += reverse.changing.eq(self._changing)
        with m.If(qp.engine.write_back):
            m.d.sync += self._changing.eq(0)

        self.rank = Signal(range(size))
        self.ev = Cat(self.rank, self.number)
        self.avoid = Signal(range(config.evs), name="avoid_ev", reset_less=True)
        self.avoiding = Signal()
        self._may_skip = Signal(name="ev_may_skip")
        self._visits = Signal(range(3 * config.rows_per_plane + 1))
        self._candidates = Signal(size, name="candidates", reset_less=True)
        # The first candidate is found in two halves: within parts of the row, then among those.
        self._part_size = part = min(size, _PART)
        self._filled = Signal(size // part, name="parts_filled", reset_less=True)
        self._firsts = Signal(
            size // part * (part - 1).bit_length(), name="firsts", reset_less=True
        )
        first_part = priority(m, self._filled)
        within_part = self._firsts.word_select(first_part, (part - 1).bit_length())
        self._position = named(m, Cat(within_part, first_part))
        self._skips = Signal(size, reset_less=True)
        self._avoids = Signal(size, reset_less=True)
        self._skipped = Signal(4, reset_less=True)
        self._avoided = Signal(4, reset_less=True)
        self._reusing = Signal(name="ev_reusing")
        self._reusable = Signal(name="ev_reusable")
        self._reused = Signal(name="ev_reused")
        self._proven_rank = Signal.like(self.rank, name="proven_rank", reset_less=True)
        rank = named(m, Mux(self._reused, self._proven_rank, self._position ^ self.row.salt))
        self.picked = Cat(rank, self.number)
        """The candidate, in TRANSMIT."""
        self._just_gathered = Signal(name="row_just_gathered")
        """The step before read this row, and did not write it."""
        m.d.sync += self._just_gathered.eq(0)
        self._within = (config.rows_per_plane - 1).bit_length()

    def plane_of(self, ev: Value) -> Value:
        return ev[(self._qp.config.evs_per_plane - 1).bit_length() :]

    def write(self, *, debts_too: bool = False) -> None:
        """Store `new_row`, which is `row` unless this step changes it."""
        debts = self.new_row.debts.as_value()
        self._rows.write(Cat(self.number, self._qp.context), self.new_row.as_value()[len(debts) :])
        if debts_too:
            self._debts.write_shared(debts)
            self._qp.m.d.sync += self._changing.eq(1)

    def _current(self, plane: Value | int) -> Value:
        """Which of a plane's rows the QP is in."""
        rows = self._qp.s.current_rows
        return rows.word_select(plane, self._within) if self._within else Const(0, 0)

    def _proven(self, plane: Value | int) -> Value:
        """Its rank, and above that its row in the plane."""
        return self._qp.s.proven_evs.word_select(plane, len(self.rank) + self._within)

    def came_through(self, ev: Value) -> None:
        plane = self.plane_of(ev)
        self._qp.m.d.sync += self._proven(plane).eq(ev)
        self._qp.m.d.sync += self._qp.s.proven.bit_select(plane, 1).eq(1)

    def rely_on_row(self) -> None:
        expect(self._qp.m, self._stored_number == self.number, "another row of EVs was read")

    def _row_of(self, plane: Value, *, may_reuse: bool) -> Value:
        m, s, within = self._qp.m, self._qp.s, self._current(plane)
        if may_reuse and self._within:
            rows = Cat(
                Mux(proven, self._proven(n)[len(self.rank) :], self._current(n))
                for n, proven in enumerate(s.proven)
            )
            within = named(m, rows).word_select(plane, self._within)
        return Cat(within, plane)

    def _enter(self, number: Value, *, may_reuse: bool) -> None:
        m = self._qp.m
        m.d.sync += [self.number.eq(number), self._may_skip.eq(1), self._visits.eq(0)]
        m.d.sync += self._reusing.eq(may_reuse)

    def begin(self, plane: Value, *, may_reuse: bool) -> None:
        """Read the plane's row. `gather` belongs two steps later, and PICK after it."""
        number = self._row_of(plane, may_reuse=may_reuse)
        self._qp.m.d.comb += self.address.eq(number)
        self._enter(number, may_reuse=may_reuse)

    def read_ahead(self, plane: Value) -> None:
        """In PICK: read the row for the packet after this one, which takes another plane."""
        self._qp.m.d.comb += self.address.eq(self._row_of(plane, may_reuse=True))

    def keep_reading(self) -> None:
        """In TRANSMIT, in case the next packet must wait for this one to commit."""
        self._qp.m.d.comb += self.address.eq(self._last_read)

    def move_on(self) -> None:
        """In TRANSMIT: to the row that was read ahead. `gather` belongs in the next step."""
        self._enter(self._last_read, may_reuse=True)

    def gather(self) -> None:
        m, row, size = self._qp.m, self.stored, self._qp.config.row_size
        self.rely_on_row()
        m.d.sync += self._just_gathered.eq(1)
        # A whole lap in vain, as when the active EVs are denied, lets in all backups.
        all_in = named(m, self._visits > self._qp.config.rows_per_plane)
        in_use = _shuffle(m, named(m, ~from_bit(row.in_use, size)), row.salt)
        # 9.3.1, 9.3.2.1: no bad or denied EV is taken. A denied one is not `present`.
        sound = named(m, self.profile.present & ~bad_evs(row.debts), size)
        good = _shuffle(m, sound, row.salt)
        plane = self._qp.plane
        rank = named(m, self._proven(plane)[: len(self.rank)])
        reusing = named(m, self._reusing & self._qp.s.proven.bit_select(plane, 1))
        m.d.sync += [self._reusing.eq(reusing), self._proven_rank.eq(rank)]
        m.d.sync += self._reusable.eq(reusing & self.profile.reuse & sound.bit_select(rank, 1))
        ahead = good & Mux(all_in, -1, in_use) & from_bit(row.position, size)
        m.d.sync += [self.row.eq(row), self._candidates.eq(ahead)]
        m.d.sync += self._skips.eq(_shuffle(m, row.skip, row.salt))
        avoid_rank, avoid_row = self.avoid[: len(self.rank)], self.avoid[len(self.rank) :]
        m.d.sync += self._avoids.eq((avoid_row == self.number) << (avoid_rank ^ row.salt))

    def pick_steps(self) -> None:
        m = self._qp.m
        wait(m, Step.PICK_READ, Step.PICK_WAIT, Step.PICK_GATHER)
        with m.State(Step.PICK_GATHER):
            self.gather()
            m.next = Step.PICK

    def pick(self) -> None:
        """In PICK. Goes on to TRANSMIT with a candidate in `picked`, or in the end to NO_EV."""
        qp, m, s, row = self._qp, self._qp.m, self._qp.s, self.row
        first = lowest(m, self._candidates)
        size = self._part_size
        parts = [self._candidates[n : n + size] for n in range(0, len(first), size)]
        m.d.sync += self._filled.eq(Cat(part.any() for part in parts))
        m.d.sync += self._firsts.eq(Cat(priority(m, part) for part in parts))
        m.d.sync += self._skipped.eq(named(m, any_by_part(first & self._skips, 4)))
        m.d.sync += self._avoided.eq(named(m, any_by_part(first & self._avoids, 4)))
        m.d.sync += [self._reusing.eq(0), self._reused.eq(self._reusable)]
        with m.If(self._reusing):
            m.d.sync += s.proven.bit_select(qp.plane, 1).eq(0)
        with m.If(self._reusable):
            m.next = Step.TRANSMIT
        with m.Elif(self._reusing & bool(self._within)):  # the row that was read is another
            m.d.sync += self.number[: self._within].eq(self._current(qp.plane))
            m.next = Step.PICK_READ
        with m.Elif(none_set(m, self._candidates)):
            m.d.comb += assign(self.new_row, position=0, salt=(row.salt << 2) + row.salt + 3)
            self.write()
            if self._within:
                following = self.number[: self._within] + 1
                m.d.sync += self._current(qp.plane).eq(following)
                m.d.sync += self.number[: self._within].eq(following)
            m.d.sync += self._visits.eq(self._visits + 1)
            m.next = Step.PICK_READ
            if qp.sends_in_runs and not self._within:
                # The RAM still gives this row, and it lacks only the new lap.
                with m.If(self._just_gathered):
                    m.d.sync += copy(self.stored, self.new_row, ("position", "salt"))
                    m.next = Step.PICK_GATHER
            with m.If(self._visits == 3 * qp.config.rows_per_plane):
                m.d.sync += s.empty_planes.eq(s.empty_planes | 1 << qp.plane)
                m.next = Step.NO_EV
        with m.Else():
            m.next = Step.TRANSMIT

    def accept(self) -> Signal:
        """In TRANSMIT: whether the candidate is taken. If not, the search goes on."""
        m, row = self._qp.m, self.row
        # 11.2.2: an EV in SKIP is passed over and made GOOD, once per packet.
        skipped = named(m, self._skipped.any() & self._may_skip & ~self._reused)
        avoided = named(m, self._avoided.any() & self.avoiding & ~self._reused)
        taken = named(m, ~skipped & ~avoided)
        m.d.comb += self.new_row.position.eq(self._position + 1)
        with m.If(~self._reused):
            self.write()
        with m.If(~taken):
            m.d.sync += self._candidates.eq(self._candidates & self._candidates - 1)
            m.next = Step.PICK
        with m.If(skipped):
            m.d.sync += [
                row.skip.eq(row.skip & ~(1 << self.picked[: len(self.rank)])),
                self._may_skip.eq(0),
            ]
        with m.If(avoided):
            m.d.sync += self.avoiding.eq(0)
        return taken

    def reset_steps(self) -> None:
        """From ROWS_BEGIN: every EV of the QP becomes GOOD."""
        qp, m = self._qp, self._qp.m
        with m.State(Step.ROWS_BEGIN):
            m.d.sync += [self.number.eq(0), self.row.eq(0)]
            m.next = Step.ROWS_READ
        wait(m, Step.ROWS_READ, Step.ROWS_WAIT, Step.ROWS_WRITE)
        with m.State(Step.ROWS_WRITE):
            self.rely_on_row()
            m.d.comb += assign(
                self.new_row, in_use=self.profile.active, salt=qp.number + self.number
            )
            self.write(debts_too=True)
            m.d.sync += self.number.eq(self.number + 1)
            m.next = Step.ROWS_READ
            with m.If(self.number.all()):
                qp.finish()
