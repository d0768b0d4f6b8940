-- Enters a request if it fits every limit, as QuotaState::admit does. With no id, it only shows the accounts.
-- ARGV: the id, the numbers that `take` reads in turn, and the name of each account.
-- It gives a verdict, the cap, the time at which the request counts, and three sets of accounts, as a bit for each:
-- those that must be loaded, those for which a reload is due, and one under which an older request waits. Then it gives
-- the accounts.

local GRANTED, DENIED, UNLOADED, WARMING = 0, 1, 2, 3
local COST = 2
local ready_at = tonumber(epoch[2])
local EXPIRED_AT_ONCE = 200
local UNCAPPED_PERCENT = 33
-- A waiter asks again every second. One that has not for this long has lost its place.
local WAITER_LEASE = 2000

local id, numbers, taken = ARGV[4], doubles(ARGV[5]), 0
local function take()
    taken = taken + 1
    return numbers[taken]
end
local lease, reload_after, makes_do, zone = take(), take(), take() == 1, take()
local starts = { [0] = take(), take(), take(), take() }
local latest_day_start = take()
local counted_at, is_fallback, input, max_input = take(), take() == 1, take(), take()
local generations, wanted_cap, min_cap, required_cap = take(), take(), take(), take()
local expected_tokens, refundable = take(), take()
local is_priced, is_free, input_price, output_price, fixed_cost = take() == 1, take() == 1, take(), take(), take()

local expired = redis.call('ZRANGEBYSCORE', DEADLINES, '-inf', now, 'LIMIT', 0, EXPIRED_AT_ONCE)
for _, lost in ipairs(expired) do
    local entry = read_entry(lost)
    redis.call('ZREM', DEADLINES, lost)
    if entry then
        release(lost, entry)
        redis.call('HDEL', ENTRIES, lost)
        -- It may have ended without being settled.
        for _, name in ipairs(names_in(entry)) do
            local it = account(name)
            it[LOADED_AT] = it[ZONE] and 0
        end
    end
end

local function refill(it, rate, limit)
    local minutes = math.max(now - it[FILLED_AT], 0) / 60000
    it[rate + 1] = limit > 0 and math.max(it[rate + 1] - minutes * it[rate], 0) or 0
    it[rate] = limit
end

local function has_rate_left(it, rate, refund)
    return it[rate] == 0 or it[rate] - it[rate + 1] + refund >= 1
end

local function turn_calendar(it)
    for period = 0, 3 do
        local at = start_of(period)
        if it[at] < starts[period] then
            it[at] = starts[period]
            for sum = at + 1, at + 9 do
                it[sum] = 0
            end
        end
    end
end

local owners, budgets, is_behind, verdict, has_room = {}, {}, {}, nil, true
local unloaded, due = 0, 0
for position = 6, #ARGV do
    local it = account(ARGV[position])
    owners[#owners + 1] = it
    is_behind[#owners] = take() == 1
    refill(it, REQUESTS, take())
    refill(it, TOKENS, take())
    it[FILLED_AT] = math.max(it[FILLED_AT], now)
    local concurrency, needs_counters = take(), take() == 1
    -- Counters of a day that has not come were turned by a clock that was wrong.
    local is_loaded = it[ZONE] == zone and it[start_of(0)] <= latest_day_start
    has_room = has_room and has_rate_left(it, REQUESTS, 0) and has_rate_left(it, TOKENS, it[RUNNING] * refundable)
    has_room = has_room and (concurrency == 0 or it[RUNNING] < concurrency)
    if is_loaded then
        turn_calendar(it)
        counted_at = math.max(counted_at, it[start_of(0)])
    end
    -- Counters from before the latest warm-up, or of a hold that has run out, may lack a settlement.
    local is_doubtful = is_loaded and it[LOADED_AT] < ready_at
    -- A part is charged only while it has limits, so one that was loaded before they changed may lack more.
    local kind = string.byte(ARGV[position])
    if is_loaded and (kind == END_USER or kind == MODEL_OR_TAG) then
        is_doubtful = is_doubtful or it[LOADED_AT] < parts_changed_at
    end
    if needs_counters and now < ready_at then
        verdict = WARMING
    elseif needs_counters and (not is_loaded or (is_doubtful and not makes_do)) then
        verdict = UNLOADED
        unloaded = unloaded + 2 ^ (#owners - 1)
    elseif needs_counters and (is_doubtful or now - it[LOADED_AT] > reload_after) then
        due = due + 2 ^ (#owners - 1)
    end
    for _ = 1, take() do
        local period, measure, high, low = take(), take(), take(), take()
        if not verdict then
            local at = sums_of(period, measure)
            local unspent = (high - it[at + HIGH]) * SPLIT + (low - it[at + LOW])
            -- A credit does not raise the limit.
            unspent = math.max(math.min(unspent, high * SPLIT + low), 0)
            budgets[#budgets + 1] = { owner = it, measure = measure, unspent = unspent, held_at = at + HELD }
        end
    end
end

local function spend(measure, prompt, cap)
    if measure == COST then
        return math.floor((prompt * input_price + cap * generations * output_price + 500000) / 1000000) + fixed_cost
    end
    return prompt + cap * generations
end

local function highest_cap_within(measure, room)
    local function fits(tried)
        return room > 0 and spend(measure, input, tried) <= room
    end
    local fitting, too_high = 0, math.max(wanted_cap, 1)
    if fits(too_high) then
        return too_high
    end
    while too_high - fitting > 1 do
        local middle = fitting + math.floor((too_high - fitting) / 2)
        if fits(middle) then
            fitting = middle
        else
            too_high = middle
        end
    end
    return fitting
end

local function cap_within(budget)
    if budget.measure == COST and (is_free or not is_priced) then
        return is_free and math.max(wanted_cap, 1) or 0
    end
    local affordable = highest_cap_within(budget.measure, budget.unspent)
    if affordable < required_cap then
        return 0
    elseif affordable > min_cap then
        local for_prompt = spend(budget.measure, input, 0)
        local share = for_prompt + math.floor((budget.unspent - for_prompt) * UNCAPPED_PERCENT / 100)
        return math.max(highest_cap_within(budget.measure, share), min_cap, 1)
    end
    return affordable
end

local cap, behind = wanted_cap, 0

-- Whether the request takes anything that others may wait for under an account, and whether there is too little of it.
local function demand_on(owner)
    local takes = not is_fallback and owner[TOKENS] > 0
    local is_short = takes and not has_rate_left(owner, TOKENS, 0)
    for _, budget in ipairs(budgets) do
        local need = budget.owner == owner and spend(budget.measure, input, cap) or 0
        if need > 0 then
            takes = true
            is_short = is_short or math.max(owner[budget.held_at], 0) + need > budget.unspent
        end
    end
    return takes, is_short
end

local function new_entry(tokens, cost)
    return { 0, counted_at, expected_tokens, tokens, tokens, cost, table.concat(ARGV, ' ', 7) }
end

local function replace_hold(tokens, cost)
    local entry = read_entry(id)
    if entry then
        release(id, entry)
    end
    hold(id, new_entry(tokens, cost), lease)
end

-- It gives the verdict, and the name of the account under which the request is now the oldest waiter.
local function judge()
    for _, budget in ipairs(budgets) do
        local allowed = cap_within(budget)
        if allowed == 0 then
            return DENIED
        end
        cap = math.min(cap, allowed)
    end
    if is_fallback then
        local entry = read_entry(id)
        -- Replacing a hold wakes the waiters, so one that is already nothing is left alone.
        if not entry or entry[AMOUNT] > 0 then
            replace_hold(0, 0)
        end
    elseif not has_room then
        return DENIED
    end
    for position, owner in ipairs(owners) do
        local name = ARGV[5 + position]
        local takes, is_short = demand_on(owner)
        local oldest = takes and oldest_waiter(name)
        if takes and (is_behind[position] or (oldest and oldest < id)) then
            behind = 2 ^ (position - 1)
        end
        if is_short or behind > 0 then
            redis.call('HSET', ACCOUNTS, '#waiting', 1)
            return DENIED, behind == 0 and name or nil
        end
    end
    return GRANTED
end

local waits_under
if not verdict and id ~= '' then
    verdict, waits_under = judge()
    for position = 6, #ARGV do
        if ARGV[position] == waits_under then
            redis.call('HSET', ACCOUNTS, OLDEST_WAITER .. waits_under, string.format('%d:%s', now + WAITER_LEASE, id))
        elseif #budgets > 0 or owners[position - 5][TOKENS] > 0 then
            stop_waiting(ARGV[position], id)
        end
    end
end
if verdict == GRANTED then
    local share = #budgets > 0 and 1 or 0
    local tokens, cost = share * spend(0, max_input, cap), share * spend(COST, max_input, cap)
    if is_fallback then
        replace_hold(tokens, cost)
    else
        hold(id, new_entry(tokens, cost), lease)
        for _, it in ipairs(owners) do
            it[REQUESTS + 1] = it[REQUESTS + 1] + 1
            it[TOKENS + 1] = it[TOKENS + 1] + expected_tokens
        end
    end
end

local saved = save_accounts()
local reply = { struct.pack('<dddddd', verdict or DENIED, cap, counted_at, unloaded, due, behind) }
for position, it in ipairs(owners) do
    local text = saved[ARGV[5 + position]]
    local is_current = it[ZONE] == zone and it[start_of(0)] <= latest_day_start
    reply[1 + position] = is_current and text or string.sub(text, 1, 48)
end
return reply
