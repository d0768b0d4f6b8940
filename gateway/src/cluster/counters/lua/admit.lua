-- Enters a request if it fits every limit, as Book::admit does. With no id, it only shows the accounts.
-- ARGV: the id, the numbers that `take` reads in turn, and the name of each account.
-- It gives a verdict, the cap, the time at which the request counts, and whether a reload is due; then the accounts.

local GRANTED, DENIED, UNLOADED, WARMING = 0, 1, 2, 3
local COST = 2
local ready_at = tonumber(epoch[2])
local EXPIRED_AT_ONCE = 200

local id, numbers, taken = ARGV[4], doubles(ARGV[5]), 0
local function take()
    taken = taken + 1
    return numbers[taken]
end
local lease, reload_after, makes_do, zone = take(), take(), take() == 1, take()
local starts = { [0] = take(), take(), take(), take() }
local counted_at, input, generations, wanted_cap = take(), take(), take(), take()
local is_priced, is_free, input_price, output_price = take() == 1, take() == 1, take(), take()

local expired = redis.call('ZRANGEBYSCORE', DEADLINES, '-inf', now, 'LIMIT', 0, EXPIRED_AT_ONCE)
for _, lost in ipairs(expired) do
    local entry = read_entry(lost)
    redis.call('ZREM', DEADLINES, lost)
    if entry then
        release(lost, entry)
        redis.call('HDEL', ENTRIES, lost)
        -- It may have ended without being settled.
        for _, it in ipairs({ account(TENANT), account(entry[KEY]) }) do
            it[LOADED_AT] = it[ZONE] and 0
        end
    end
end

local function refill(it, rate, limit)
    local minutes = math.max(now - it[FILLED_AT], 0) / 60000
    it[rate + 1] = limit > 0 and math.max(it[rate + 1] - minutes * it[rate], 0) or 0
    it[rate] = limit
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

local owners, budgets, verdict, is_due, has_room = {}, {}, nil, 0, true
for position = 6, #ARGV do
    local it = account(ARGV[position])
    owners[#owners + 1] = it
    refill(it, REQUESTS, take())
    refill(it, TOKENS, take())
    it[FILLED_AT] = math.max(it[FILLED_AT], now)
    local concurrency, needs_counters, is_loaded = take(), take() == 1, it[ZONE] == zone
    for _, rate in ipairs({ REQUESTS, TOKENS }) do
        has_room = has_room and (it[rate] == 0 or it[rate] - it[rate + 1] >= 1)
    end
    has_room = has_room and (concurrency == 0 or it[RUNNING] < concurrency)
    if is_loaded then
        turn_calendar(it)
        counted_at = math.max(counted_at, it[start_of(0)])
    end
    -- Counters from before the latest warm-up, or of a hold that has run out, may lack a settlement.
    local is_doubtful = is_loaded and it[LOADED_AT] < ready_at
    if needs_counters and now < ready_at then
        verdict = WARMING
    elseif needs_counters and (not is_loaded or (is_doubtful and not makes_do)) then
        verdict = UNLOADED
    elseif needs_counters and (is_doubtful or now - it[LOADED_AT] > reload_after) then
        is_due = 1
    end
    for _ = 1, take() do
        local period, measure, high, low = take(), take(), take(), take()
        if not verdict then
            local at = sums_of(period, measure)
            local unspent = (high - it[at + HIGH]) * SPLIT + (low - it[at + LOW])
            -- A credit does not raise the limit.
            unspent = math.max(math.min(unspent, high * SPLIT + low), 0)
            budgets[#budgets + 1] = { measure = measure, unspent = unspent, held = it[at + HELD] }
        end
    end
end

local function most(measure, cap)
    if measure == COST then
        return math.floor((input * input_price + cap * generations * output_price + 500000) / 1000000)
    end
    return input + cap * generations
end

local function affordable_cap(budget, cap)
    if budget.measure == COST and (is_free or not is_priced) then
        return is_free and cap or 0
    end
    local function fits(tried)
        return budget.unspent > 0 and most(budget.measure, tried) <= budget.unspent
    end
    if fits(cap) then
        return cap
    end
    local fitting, too_high = 0, cap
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

local cap = wanted_cap
local function judge()
    for _, budget in ipairs(budgets) do
        local affordable = affordable_cap(budget, math.max(wanted_cap, 1))
        if affordable == 0 then
            return DENIED
        end
        cap = math.min(cap, affordable)
    end
    if not has_room then
        return DENIED
    end
    for _, budget in ipairs(budgets) do
        if math.max(budget.held, 0) + most(budget.measure, cap) > budget.unspent then
            redis.call('HSET', ACCOUNTS, '#waiting', 1)
            return DENIED
        end
    end
    return GRANTED
end

verdict = verdict or (id == '' and DENIED) or judge()
if verdict == GRANTED then
    local share = #budgets > 0 and 1 or 0
    local tokens, cost = share * most(0, cap), share * most(COST, cap)
    hold(id, { 0, counted_at, input, tokens, tokens, cost, ARGV[#ARGV] }, lease)
    for _, it in ipairs(owners) do
        it[REQUESTS + 1] = it[REQUESTS + 1] + 1
        it[TOKENS + 1] = it[TOKENS + 1] + input
    end
end

local saved, reply = save_accounts(), { struct.pack('<dddd', verdict, cap, counted_at, is_due) }
for position, it in ipairs(owners) do
    local text = saved[ARGV[5 + position]]
    reply[1 + position] = it[ZONE] == zone and text or string.sub(text, 1, 48)
end
return reply
